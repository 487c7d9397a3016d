const main = () => document.querySelector("main");
let shown = main().outerHTML;

// Anywhere else, the admin port's address would be that of the visitor's own machine.
const isLoopback = /^(localhost|.+\.localhost|127\.\d+\.\d+\.\d+|\[::1\])$/.test(location.hostname);
let output = "";

// The line that names the error. Python ends with it, while Node and Java put it above a stack whose lines are indented.
function findError(lines) {
  const named = lines.findLastIndex((line) => /^(\S*(Error|Exception)\b.*:|Exception in |panic:|thread .* panicked)/.test(line));
  return named >= 0 ? named : lines.findIndex((line) => /\b(error|fatal|exception)\b/i.test(line));
}

// Repeats the error above the output and scrolls to it there. Output with no error is shown from its end.
function showError() {
  const pre = main().querySelector("pre");
  const lines = pre.textContent.split("\n");
  const index = findError(lines);
  main().querySelector(".error").textContent = lines[index]?.slice(0, 500) ?? "";
  if (index < 0) return pre.scrollTo(0, pre.scrollHeight);
  const mark = document.createElement("mark");
  mark.textContent = lines[index];
  pre.replaceChildren([...lines.slice(0, index), ""].join("\n"), mark, ["", ...lines.slice(index + 1)].join("\n"));
  pre.scrollTo(0, mark.offsetTop - pre.clientHeight / 2);
}

function showOutput() {
  const pre = main().querySelector("pre");
  if (!main().dataset.output || pre.textContent === output) return;
  pre.textContent = output;
  showError();
}

async function fetchOutput() {
  if (!isLoopback || !main().dataset.output) return;
  try {
    const response = await fetch(main().dataset.output, { cache: "no-store" });
    if (response.ok) output = await response.text();
    showOutput();
  } catch {
    // The admin port is out of reach, or does not know this origin. The page has the reason all the same.
  }
}

async function poll() {
  fetchOutput();
  try {
    const response = await fetch(location.href, { headers: { "Anteroom-Poll": "1" }, cache: "no-store" });
    const ours = response.headers.get("Proxy-Status")?.startsWith("anteroom");
    if (!ours && main().dataset.reload === "on-recovery") return location.reload();
    const page = new DOMParser().parseFromString(await response.text(), "text/html");
    const next = ours && page.querySelector("main");
    // Replaced only when it changes, so that a selection or a scroll position survives.
    if (next && next.outerHTML !== shown) {
      shown = next.outerHTML;
      document.title = page.title;
      main().replaceWith(next);
      showOutput();
      showError();
    }
  } catch {
    main().dataset.reload = "on-recovery";
  }
  setTimeout(poll, 300);
}

// One retry, and no second one soon after: the request itself may be what breaks the app.
if (main().dataset.reload === "once" && Date.now() - (sessionStorage.anteroomRetried ?? 0) > 10000) {
  sessionStorage.anteroomRetried = Date.now();
  main().dataset.reload = "on-recovery";
}

showError();
if (main().dataset.reload === "never") fetchOutput();
else poll();
