// Asks for a reply, and keeps its record up to date. A reply goes on while another chat is shown.
//
// Its record adds: reasoning, model, tokens, rate, `skipped` (the earliest messages that the model was not given), and
// `state`, which is unfinished, done, stopped, limit, full or failed. The last two have an `error`.

import { complete } from "./api.js";
import { addMessage, changeMessage, forModel, getChat, getMessage, pathTo } from "./chats.js";
import { connect, connection, currentModel } from "./connection.js";
import { requestFields } from "./settings.js";
import { announce } from "./store.js";

const SAVE_MILLISECONDS = 1000;

// By chat: the reply's `id`, its `controller`, and whether the server is `silent`.
export const running = new Map();

export const stop = (chat) => running.get(chat)?.controller.abort();

// How many messages to leave out, so that about half of the earlier turns go. There is none if only the last is left.
export function skipMore(question, skipped) {
  const starts = pathTo(question).flatMap(({ role }, index) => (role === "user" && index > skipped ? [index] : []));
  return starts[Math.ceil(starts.length / 2) - 1];
}

// Leave is given for one model's context, and holds for the replies that follow.
function skippedBefore(messages, model) {
  const last = messages.findLast((message) => message?.role === "assistant");
  return last && last.model === model ? last.skipped : 0;
}

function refuseWithout(picture) {
  throw new Error(`The browser no longer has ${picture}. Edit its message to remove it.`);
}

// `replaced` is the reply that this is another version of. With `makeRoom`, earlier turns are left out until it fits.
export async function reply(question, { replaced, makeRoom = false } = {}) {
  const path = pathTo(question);
  const { chat } = path[0];
  const { settings } = getChat(chat);
  const model = currentModel(chat);
  let skipped = makeRoom ? skipMore(question, replaced.skipped) : skippedBefore([...path, replaced], model);
  const blank = { role: "assistant", content: "", reasoning: "", state: "unfinished" };
  const run = { id: addMessage(chat, question, { ...blank, model, skipped }), controller: new AbortController() };
  running.set(chat, run);

  let ending;
  while (!ending) {
    try {
      const messages = await forModel(settings.system, path.slice(skipped), refuseWithout);
      ending = await receive(run, { model, messages, ...requestFields(settings) });
    } catch (error) {
      const full = error.code === "context_length_exceeded";
      if (run.controller.signal.aborted) ending = { state: "stopped" };
      else if (full && makeRoom && skipMore(question, skipped)) skipped = skipMore(question, skipped);
      else ending = { state: full ? "full" : "failed", error: error.message };
      if (error.code === "invalid_api_key") connection.locked = true;
      if (error.code === "model_not_found") connect(announce);
      changeMessage(run.id, { skipped });
    }
  }
  run.controller.abort();
  running.delete(chat);
  changeMessage(run.id, ending);
  // Stop must go even if the chat has been deleted, which leaves no record to change.
  announce();
}

async function receive(run, request) {
  const onSilence = (silent) => {
    run.silent = silent;
    changeMessage(run.id, {});
  };
  const progress = { content: "", reasoning: "", tokens: 0 };
  // The rate leaves out the wait for the first token.
  let [first, finish, saved] = [null, null, performance.now()];
  for await (const { choices, usage, model } of complete(request, run.controller.signal, onSilence)) {
    // Its chat has been deleted, perhaps in another tab.
    if (!getMessage(run.id)) break;
    const time = performance.now();
    progress.content += choices?.[0]?.delta?.content ?? "";
    progress.reasoning += choices?.[0]?.delta?.reasoning_content ?? "";
    progress.model = model ?? request.model;
    finish ??= choices?.[0]?.finish_reason;
    if (usage?.completion_tokens > progress.tokens) {
      progress.tokens = usage.completion_tokens;
      first ??= { time, tokens: progress.tokens };
      if (time > first.time) progress.rate = (1000 * (progress.tokens - first.tokens)) / (time - first.time);
    }
    const later = time - saved < SAVE_MILLISECONDS;
    if (!later) saved = time;
    changeMessage(run.id, progress, { later });
  }
  if (finish !== "length") return { state: "done" };
  if (progress.tokens >= request.max_tokens) return { state: "limit" };
  return { state: "full", error: "The reply was cut off, because the model's context is full." };
}
