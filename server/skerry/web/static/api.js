// Calls the server that served this page. Paths are relative, so the page also works under a proxy's prefix.

const UNREACHABLE_MESSAGE = "The server cannot be reached. Check that it is still running.";
const HEALTH_TIMEOUT_MS = 10_000;

let apiKey = "";

export const hasKey = () => apiKey !== "";
export const setKey = (value) => (apiKey = value);

// An error with the fields of the server's `error` object and a user-facing message.
export class Failure extends Error {
  constructor({ code, message, field, reason, amount, limit, retry_after: retryAfter }) {
    const busyMessage = `The server is busy. Try again in about ${Math.ceil(retryAfter)} s.`;
    super(code === "RESOURCE_EXHAUSTED" ? busyMessage : message);
    Object.assign(this, { code, field, reason, amount, limit });
  }
}

// Sends a GET, or a POST if there is a `body`. Returns the response's JSON.
export async function fetchJson(path, body, signal) {
  return (await sendRequest(path, body, signal)).json();
}

// Returns a value that changes when the server restarts or has loaded its model, or null if it cannot be reached.
export async function getServerState() {
  const response = await fetch("health", { signal: AbortSignal.timeout(HEALTH_TIMEOUT_MS) }).catch(() => null);
  await response?.blob().catch(() => {}); // Frees the connection.
  return response && `${response.headers.get("Skerry-Instance")} ${response.status}`;
}

// Yields [name, data] for each server-sent event, up to the result.
export async function* fetchEvents(path, body, signal) {
  const response = await sendRequest(path, body, signal, "text/event-stream");
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let buffer = "";
  for (;;) {
    const { value, done } = await reader.read().catch(() => ({ done: true }));
    signal.throwIfAborted();
    if (done) throw new Failure({ message: "The connection to the server broke before the result came." });
    const events = (buffer + value).split("\n\n");
    buffer = events.pop();
    for (const event of events) {
      const [, name, json] = event.match(/^event: (\w+)\ndata: (.*)$/s);
      const data = JSON.parse(json);
      if (name === "error") throw new Failure(data.error);
      yield [name, data];
      if (name === "result") return;
    }
  }
}

async function sendRequest(path, body, signal, accept = "application/json") {
  const headers = { Accept: accept };
  if (body) headers["Content-Type"] = "application/json";
  if (apiKey) headers.Authorization = `Bearer ${apiKey}`;
  const options = { method: body ? "POST" : "GET", body: JSON.stringify(body), headers, signal };
  const response = await fetch(path, options).catch(() => {
    throw new Failure({ message: UNREACHABLE_MESSAGE });
  });
  if (response.ok) return response;
  const failure = await response.json().catch(() => null); // A proxy's own errors are not JSON.
  throw new Failure(failure?.error ?? { message: `The server answered with status ${response.status}.` });
}
