const main = () => document.querySelector("main");
const showEnd = () => main().querySelector("pre").scrollTo(0, 1e9);
let shown = main().outerHTML;

// Anywhere else, the admin port's address would be that of the visitor's own machine.
const isLoopback = /^(localhost|.+\.localhost|127\.\d+\.\d+\.\d+|\[::1\])$/.test(location.hostname);
let output = "";

function showOutput() {
  const pre = main().querySelector("pre");
  if (!main().dataset.output || pre.textContent === output) return;
  pre.textContent = output;
  showEnd();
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
      showEnd();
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

showEnd();
if (main().dataset.reload === "never") fetchOutput();
else poll();
