// The client of the server. The API key stays in this tab, apart from the chats, and goes only into a header.

// A working server sends something every 5 s.
const PATIENCE_SECONDS = 15;
export const SILENT = `The server has sent nothing for over ${PATIENCE_SECONDS} seconds, and may be stuck.`;

// A browser may be set to refuse storage. The key then lasts as long as the page.
function withStorage(use) {
  try {
    return use(sessionStorage);
  } catch {
    return null;
  }
}

let key = withStorage((storage) => storage.getItem("key"));

export function setKey(text) {
  key = text;
  withStorage((storage) => storage.setItem("key", key));
}

const failure = (message, code) => Object.assign(new Error(message), { code });

async function call(path, options = {}) {
  const headers = new Headers({ "Content-Type": "application/json" });
  // A header holds bytes, one to a character.
  if (key) headers.set("Authorization", `Bearer ${String.fromCharCode(...new TextEncoder().encode(key))}`);
  const response = await fetch(path, { ...options, headers }).catch(() => {
    throw failure("The server cannot be reached. Check that it is still running.");
  });
  if (response.ok) return response;
  if (response.status === 401) {
    throw failure(key ? "The server refused that API key." : "This server needs an API key.", "invalid_api_key");
  }
  const { message, code } = (await response.json().catch(() => null))?.error ?? {};
  const said = message ?? `The server answered with status ${response.status}.`;
  throw failure(response.status === 429 ? `The server is busy: ${said}` : said, code);
}

// Calls `onSilence(true)` when nothing has been heard for too long, and `onSilence(false)` if that then ends. The
// request is left open, since a server that is loading a model is silent too.
function watch(onSilence) {
  let [timer, silent] = [0, false];
  const stop = () => {
    clearTimeout(timer);
    if (silent) onSilence((silent = false));
  };
  const heard = () => {
    stop();
    timer = setTimeout(() => onSilence((silent = true)), PATIENCE_SECONDS * 1000);
  };
  heard();
  return { heard, stop };
}

// Those that can reply.
export async function listModels(onSilence) {
  const watcher = watch(onSilence);
  try {
    const { data } = await (await call("v1/models", { cache: "no-store" })).json();
    return data.filter(({ task }) => task !== "embed" && task !== "rerank");
  } finally {
    watcher.stop();
  }
}

// Yields the JSON of each server-sent event.
export async function* complete(request, signal, onSilence) {
  const watcher = watch(onSilence);
  try {
    const usage = { include_usage: true, continuous_usage_stats: true };
    const body = JSON.stringify({ ...request, stream: true, stream_options: usage });
    const response = await call("v1/chat/completions", { method: "POST", body, signal });
    const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
    for (let rest = ""; ; ) {
      const { value } = await reader.read().catch(() => ({}));
      if (value === undefined) throw failure("The connection was lost before the reply ended.");
      watcher.heard();
      const lines = (rest + value).split("\n");
      rest = lines.pop();
      for (const line of lines.filter((line) => line.startsWith("data:"))) {
        const data = line.slice("data:".length).trim();
        if (data === "[DONE]") return;
        const chunk = JSON.parse(data);
        if (chunk.error) throw failure(chunk.error.message ?? "The reply failed.", chunk.error.code);
        yield chunk;
      }
    }
  } finally {
    watcher.stop();
  }
}
