// Listens in each way that a browser can, through a proxy that the test interrupts, and reports what it saw.

const direct = new URLSearchParams(location.search).get("direct");

/** @type {Record<string, unknown[]>} */
const seen = { sse: [], named: [], plain: [], envelope: [], foreign: [] };

/**
 * @param {string} where
 * @param {unknown} what
 */
function note(where, what) {
  seen[where].push(what);
  const report = new WebSocket(`ws://${location.host}/report`);
  report.onopen = () => report.send(JSON.stringify(seen));
}

const source = new EventSource("/items");
source.onmessage = (/** @type {MessageEvent<string>} */ event) => note("sse", event.data);
source.addEventListener("tick", (/** @type {MessageEvent<string>} */ event) => note("named", event.data));

const plain = new WebSocket(`ws://${location.host}/items`);
plain.onmessage = (/** @type {MessageEvent<string>} */ event) => note("plain", event.data);

let after = "";
function listen() {
  const socket = new WebSocket(`ws://${location.host}/items?envelope&after=${after}`);
  socket.onmessage = (/** @type {MessageEvent<string>} */ event) => {
    const message = JSON.parse(event.data);
    after = message.id ?? after;
    note("envelope", message.notice ?? message.data);
  };
  socket.onclose = () => setTimeout(listen, 200);
}
listen();

for (const foreign of [new EventSource(`http://${direct}/items`), new WebSocket(`ws://${direct}/items`)]) {
  foreign.addEventListener("open", () => note("foreign", "admitted"));
  foreign.addEventListener("error", () => note("foreign", "refused"), { once: true });
}

export {};
