(() => {
  const { src, dataset } = document.currentScript;
  // A framework that hydrates the whole document must not find it there.
  document.currentScript.remove();

  // A reload asks anew only for the page, and takes its styles and scripts from the cache if their headers allow that.
  function revalidateAssets() {
    const isOurs = ({ name, initiatorType }) =>
      ["link", "script", "css"].includes(initiatorType) && name !== src && name.startsWith(`${location.origin}/`);
    const revalidate = ({ name }) =>
      fetch(name, { cache: "no-cache", signal: AbortSignal.timeout(1000) }).then((response) => response.blob());
    return Promise.allSettled(performance.getEntriesByType("resource").filter(isOurs).map(revalidate));
  }

  async function reload() {
    await revalidateAssets();
    // The answer to a form cannot be had again without sending it again, so the form itself is shown.
    if (!("posted" in dataset)) location.reload();
    else if (history.length > 1) history.back();
    else location.replace(location.href.split("#")[0]);
  }

  function connect() {
    const socket = new WebSocket(`${new URL(src).origin.replace("http", "ws")}/.anteroom/reload?${dataset.version}`);
    socket.onclose = () => setTimeout(reconnect, 500);
    socket.onmessage = () => {
      socket.onclose = null;
      reload();
    };
  }

  // The next server on this port may know nothing of reloading, and must not be asked for ever.
  async function reconnect() {
    try {
      const response = await fetch(src);
      if (response.ok && response.headers.get("Content-Type")?.startsWith("text/javascript")) connect();
      else if (response.status >= 502) setTimeout(reconnect, 500);
    } catch {
      setTimeout(reconnect, 500);
    }
  }

  connect();
})();
