const main = () => document.querySelector("main");
const showEnd = () => main().querySelector("pre").scrollTo(0, 1e9);
let shown = main().outerHTML;

async function poll() {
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
if (main().dataset.reload !== "never") poll();
