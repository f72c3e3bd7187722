// Requests to the studio's server. URLs are relative, because the page's path holds the access token.
// Every failure is an Error whose message can be displayed.

const GENERATE_PATH = "gradio_api/call/generate";

async function fetchJson(path, options) {
  const response = await fetch(path, options).catch(() => {
    throw new Error("The studio does not respond. Check that it is still running.");
  });
  if (response.ok) return response.json();
  const { error } = await response.json().catch(() => ({}));
  throw new Error(error ?? `The studio failed with status ${response.status}. See its terminal.`);
}

export const getJson = (path) => fetchJson(path);
const postBody = (path, type, body) => fetchJson(path, { method: "POST", headers: { "Content-Type": type }, body });

export async function postFile(path, file, maxMegabytes) {
  if (file.size > maxMegabytes * 1e6) throw new Error(`It is larger than ${maxMegabytes} MB.`);
  return postBody(path, "application/octet-stream", file);
}

/** Queue `form`, and call `onProgress` with each state, which may hold the batch so far. `signal` stops it. */
export async function generateBatch(form, onProgress, signal) {
  if (signal.aborted) return;
  // Closing the event stream is not enough: the server may not have seen it open.
  const requestId = crypto.getRandomValues(new Uint32Array(4)).join("_");
  const cancelRequest = () => fetchJson(`cancellations/${requestId}`, { method: "POST", keepalive: true });
  const { promise, resolve, reject } = Promise.withResolvers();
  signal.addEventListener("abort", () => cancelRequest().then(resolve, reject));
  const body = JSON.stringify({ data: [JSON.stringify({ ...form, request_id: requestId })] });
  const { event_id } = await postBody(GENERATE_PATH, "application/json", body);
  const events = new EventSource(`${GENERATE_PATH}/${event_id}`);
  const handleMessage = ({ data }) => {
    const [state] = JSON.parse(data);
    onProgress(state);
    if (state.is_done || (state.error && signal.aborted)) resolve();
    else if (state.error) reject(new Error(state.error));
  };
  events.addEventListener("generating", handleMessage);
  events.addEventListener("complete", handleMessage);
  events.addEventListener("error", () => signal.aborted || reject(new Error("Generation failed. See the studio's terminal.")));
  return promise.finally(() => events.close());
}
