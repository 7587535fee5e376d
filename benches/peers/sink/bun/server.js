// The relay in Bun: its built-in publish for WebSocket clients, and a direct stream for each SSE client.

const [posts, items, folder] = Bun.argv.slice(2);

/** @type {Set<ReadableStreamDirectController>} */
const streams = new Set();

const feed = Bun.serve({
  hostname: "127.0.0.1",
  port: Number(items),
  idleTimeout: 0,
  tls: folder ? { cert: Bun.file(`${folder}/cert.pem`), key: Bun.file(`${folder}/key.pem`) } : undefined,
  fetch(request, server) {
    if (server.upgrade(request)) return undefined;
    const body = new ReadableStream({
      type: "direct",
      pull(stream) {
        streams.add(stream);
        stream.write(":\n\n");
        stream.flush();
        return new Promise(() => request.signal.addEventListener("abort", () => streams.delete(stream)));
      },
    });
    return new Response(body, { headers: { "Content-Type": "text/event-stream" } });
  },
  websocket: {
    open: (socket) => void socket.subscribe("items"),
    message() {},
  },
});

Bun.serve({
  hostname: "127.0.0.1",
  port: Number(posts),
  idleTimeout: 0,
  async fetch(request) {
    const lines = (await request.text()).split("\n");
    for (const line of lines) feed.publish("items", line);
    if (streams.size > 0) {
      const events = Buffer.from(lines.map((line) => `data: ${line}\n\n`).join(""));
      for (const stream of streams) stream.write(events);
    }
    return new Response();
  },
});
