// The browser client of a spoutline feed. It has no dependencies, and also runs in Node.
//
// It reads server-sent events with `fetch`, because an `EventSource` gives up for good at any status but 200, cannot send
// a token in a header, and hides the heartbeats that show a connection to be alive.

/** @typedef {"connecting" | "live" | "reconnecting" | "closed"} Status */

/**
 * A control message from the server.
 * @typedef {object} Notice
 * @property {"gap" | "reset" | "skip" | "cutoff" | "end"} notice
 * @property {string} reason
 * @property {number | null} [missed] For `gap`, the number of missed items, if it is known.
 * @property {number} [code] For `cutoff`, its cause, such as 4003 for an expired credential.
 */

/**
 * @template T
 * @typedef {object} Options
 * @property {(item: T, details: {id: string, event: string}) => void} [onItem] `event` is empty for an unnamed item.
 * @property {(notice: Notice) => void} [onNotice]
 * @property {(status: Status, error?: Error & {status?: number}) => void} [onStatus] Called at each change, and after
 *   each failed attempt. `error.status` is the HTTP status, if the server or a proxy refused the request.
 * @property {string | null | (() => string | Promise<string>)} [token] A bearer token, or a function that is called
 *   before each attempt. Default: none.
 * @property {string} [after] The id to resume after. Default: none.
 * @property {(data: string) => T} [parse] Default: `JSON.parse`. Use `String` for a feed of text.
 * @property {RequestCredentials} [credentials] As for `fetch`. Default: "same-origin".
 * @property {number} [idleTimeoutMs] Reconnects after this long without a byte. Default: 45,000, or three heartbeats.
 * @property {number} [minDelayMs] The limit on the first delay before a reconnection. Default: 250.
 * @property {number} [maxDelayMs] The limit doubles with each failure, up to this. Default: 5,000.
 */

/** @typedef {{id?: string, event: string, data: string[]}} ServerEvent */

const NOTICE_NAMES = ["gap", "reset", "skip", "cutoff", "end"];
const POSITION_EVENT = "spoutline.position";

/** The 4xx statuses that can be temporary. Some proxies answer 404 while they have no backend. */
const TEMPORARY_STATUSES = [404, 408, 429];

/**
 * Follows the feed at `url`, and resumes after the last item whenever the connection ends or fails.
 *
 * It stops at `close()`, or at a 4xx that a retry cannot change. An exception in a callback does not stop it.
 *
 * @template [T=any]
 * @param {string | URL} url
 * @param {Options<T>} [options]
 * @returns {{readonly lastId: string, close(): void}}
 */
export function subscribe(url, options = {}) {
  const { token, credentials, parse = JSON.parse, idleTimeoutMs = 45_000, minDelayMs = 250, maxDelayMs = 5_000 } = options;
  let lastId = options.after ?? "";
  let isClosed = false;
  /** Ends the current attempt or delay. */
  let interrupt = () => {};

  /** @type {NonNullable<Options<T>["onStatus"]>} */
  const reportStatus = (status, error) => runCallback(() => options.onStatus?.(status, error));

  /** @param {Error} [error] */
  function close(error) {
    if (isClosed) return;
    isClosed = true;
    interrupt();
    reportStatus("closed", error);
  }

  /** @param {ServerEvent} serverEvent */
  function dispatchEvent({ id, event, data }) {
    if (isClosed) return;
    lastId = id ?? lastId;
    if (data.length === 0 || event === POSITION_EVENT) return;
    const text = data.join("\n");
    if (NOTICE_NAMES.includes(event)) runCallback(() => options.onNotice?.(JSON.parse(text)));
    else runCallback(() => options.onItem?.(parse(text), { id: lastId, event }));
  }

  /**
   * @param {AbortSignal} signal
   * @param {() => void} onActivity
   */
  async function readStream(signal, onActivity) {
    // With a second type, the server refuses with 503, instead of with the empty stream that an `EventSource` needs.
    const headers = new Headers({ Accept: "text/event-stream, text/plain;q=0.1" });
    const bearer = typeof token === "function" ? await token() : token;
    if (bearer) headers.set("Authorization", `Bearer ${bearer}`);
    if (lastId) headers.set("Last-Event-ID", lastId);
    const response = await fetch(url, { headers, signal, credentials, cache: "no-store" });
    const isStream = response.headers.get("Content-Type")?.startsWith("text/event-stream");
    if (response.status !== 200 || !isStream || !response.body) {
      const isText = response.headers.get("Content-Type")?.startsWith("text/plain");
      const cause = isText ? (await response.text()).trim().slice(0, 200) : "the response is not an event stream";
      throw Object.assign(new Error(`HTTP ${response.status}: ${cause}`), { status: response.status });
    }
    signal.throwIfAborted();
    reportStatus("live");
    const [reader, decoder, parseText] = [response.body.getReader(), new TextDecoder(), createParser(dispatchEvent)];
    for (;;) {
      onActivity();
      const { done, value } = await reader.read();
      if (done || signal.aborted) return;
      parseText(decoder.decode(value, { stream: true }));
    }
  }

  /**
   * Makes one attempt. It ends at the timeout even if the token function never returns.
   * @returns {Promise<(Error & {status?: number}) | undefined>} The error, unless the stream ended normally.
   */
  function connect() {
    return new Promise((resolve) => {
      const controller = new AbortController();
      /** @type {ReturnType<typeof setTimeout> | undefined} */
      let timer;
      /** @param {Error} [error] */
      const finish = (error) => {
        clearTimeout(timer);
        controller.abort();
        resolve(error);
      };
      const restartTimer = () => {
        clearTimeout(timer);
        if (controller.signal.aborted) return;
        // A longer delay would overflow, and expire at once.
        timer = setTimeout(() => finish(new Error(`no data for ${idleTimeoutMs} ms`)), Math.min(idleTimeoutMs, 2 ** 31 - 1));
      };
      interrupt = finish;
      restartTimer();
      readStream(controller.signal, restartTimer).then(
        () => finish(),
        (error) => finish(error instanceof Error ? error : new Error(String(error))),
      );
    });
  }

  /**
   * Waits for `delayMs`, or until the browser is online again.
   * @param {number} delayMs
   * @returns {Promise<void>}
   */
  function waitForRetry(delayMs) {
    return new Promise((resolve) => {
      const finish = () => {
        clearTimeout(timer);
        globalThis.removeEventListener?.("online", finish);
        resolve();
      };
      const timer = setTimeout(finish, delayMs);
      globalThis.addEventListener?.("online", finish);
      interrupt = finish;
    });
  }

  async function followFeed() {
    let delayLimitMs = minDelayMs;
    if (!isClosed) reportStatus("connecting");
    while (!isClosed) {
      const startedAt = performance.now();
      const error = await connect();
      const status = error?.status ?? 0;
      const isTemporary = TEMPORARY_STATUSES.includes(status) || (status === 401 && typeof token === "function");
      if (status >= 400 && status < 500 && !isTemporary) close(error);
      if (!isClosed) reportStatus("reconnecting", error);
      if (isClosed) return;
      // A stream that ends at once, as that of a finished job does, counts as a failure.
      if (performance.now() - startedAt >= maxDelayMs) delayLimitMs = minDelayMs;
      await waitForRetry(delayLimitMs * (0.5 + Math.random() / 2));
      delayLimitMs = Math.min(delayLimitMs * 2, maxDelayMs);
    }
  }

  // No callback runs before the caller has the return value.
  queueMicrotask(followFeed);
  return {
    get lastId() {
      return lastId;
    },
    close: () => close(),
  };
}

/**
 * Reports an exception from `callback` without propagating it.
 * @param {() => void} callback
 */
function runCallback(callback) {
  try {
    callback();
  } catch (error) {
    (globalThis.reportError ?? console.error)(error);
  }
}

/**
 * Returns a function that takes the successive pieces of one event stream. The server ends each line with LF.
 * @param {(event: ServerEvent) => void} onEvent Called for each complete event.
 * @returns {(text: string) => void}
 */
function createParser(onEvent) {
  let partialLine = "";
  /** @type {ServerEvent} */
  let current = { event: "", data: [] };
  return (text) => {
    const lines = text.split("\n");
    lines[0] = partialLine + lines[0];
    partialLine = lines.pop() ?? "";
    for (const line of lines) {
      if (line.startsWith("data: ")) current.data.push(line.slice(6));
      else if (line.startsWith("id: ")) current.id = line.slice(4);
      else if (line.startsWith("event: ")) current.event = line.slice(7);
      else if (line === "") {
        onEvent(current);
        current = { event: "", data: [] };
      }
    }
  };
}
