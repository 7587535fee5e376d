// Follows /items with each popular client of the browser or of Node, as its README shows. In Node, the first argument is
// the server's address. Every event's data is parsed as JSON. Logs `<<CLIENT VALUE>>` for each, and for a parse error.

/** @type {any} */
const { process, EventSourcePolyfill } = globalThis;
const host = process ? process.argv[2] : location.host;
const url = `http://${host}/items`;

/** @type {(specifier: string) => Promise<any>} */
const loadModule = (specifier) => import(specifier);

/** @type {(client: string, value: unknown) => void} */
const report = (client, value) => console.log(`<<${client} ${JSON.stringify(value)}>>`);

/**
 * @param {string} client
 * @param {string} data
 */
function reportData(client, data) {
  try {
    report(client, JSON.parse(data));
  } catch (error) {
    report(client, String(error));
  }
}

/**
 * @param {string} client
 * @param {typeof EventSource} Source
 */
function followEventSource(client, Source) {
  const source = new Source(url);
  source.onmessage = (event) => reportData(client, event.data);
  for (const name of ["gap", "reset"]) source.addEventListener(name, (event) => reportData(client, event.data));
}

/**
 * @param {string} client
 * @param {typeof WebSocket} Socket
 */
function followWebSocket(client, Socket, after = "") {
  const socket = new Socket(`ws://${host}/items/?envelope&after=${after}`, "json");
  socket.onmessage = (event) => {
    const message = JSON.parse(event.data);
    after = message.id ?? after;
    if (message.notice !== "position") report(client, message.data ?? message);
  };
  // Node's WebSocket fires no close event after a failed handshake.
  socket.onclose = socket.onerror = () => {
    socket.onclose = socket.onerror = () => {};
    setTimeout(() => followWebSocket(client, Socket, after), 200);
  };
}

const { subscribe } = await loadModule("./spoutline.js");

/**
 * @param {string} client
 * @param {object} options
 */
function followWithOwnClient(client, options) {
  return subscribe(url, {
    onItem: (/** @type {unknown} */ item) => report(client, item),
    onNotice: (/** @type {unknown} */ notice) => report(client, notice),
    onStatus: (/** @type {string} */ status, /** @type {Error=} */ error) => report(`${client}:status`, `${status} ${error?.message}`),
    ...options,
  });
}

if (process) {
  followEventSource("node-EventSource", EventSource);
  followEventSource("eventsource", (await loadModule("eventsource")).EventSource);
  followWebSocket("node-WebSocket", WebSocket);
  followWebSocket("ws", (await loadModule("ws")).WebSocket);
  // A token is the time at which it expires.
  followWithOwnClient("spoutline-renewing", { token: async () => String(Date.now() + 3000), maxDelayMs: 100, minDelayMs: 50 });
  followWithOwnClient("spoutline-expired", { token: "1" });
  // Its timeout is below the heartbeat interval. After the first one, another subscription takes over.
  const timingOut = followWithOwnClient("spoutline-timeout", {
    idleTimeoutMs: 400,
    onStatus(/** @type {string} */ status, /** @type {Error=} */ error) {
      report("spoutline-timeout:status", `${status} ${error?.message}`);
      if (status !== "reconnecting") return;
      timingOut.close();
      followWithOwnClient("spoutline-timeout", { after: timingOut.lastId });
    },
  });
} else {
  followEventSource("chromium-EventSource", EventSource);
  followEventSource("event-source-polyfill", EventSourcePolyfill);
  followWebSocket("chromium-WebSocket", WebSocket);
  followWithOwnClient("spoutline", {});
  (await loadModule("./fetch-event-source/fetch")).fetchEventSource(url, {
    onmessage: (/** @type {{data: string}} */ message) => reportData("fetch-event-source", message.data),
    onclose() {
      throw new Error("retry");
    },
  });
}

export {};
