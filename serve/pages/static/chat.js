import words from "./chat_words.js";
import { byId, element, post, submitOnEnter, translator } from "./common.js";

const word = translator(words);
const presets = JSON.parse(document.body.dataset.presets);
const strategies = [byId("strategy-A"), byId("strategy-B")];
// Each has what the user said, its row of replies, and their texts.
let exchanges = [];
let underWay = null;
// A random cache salt lets the server reuse this page's history, even when it regenerates or compares replies.
const cacheSalt = crypto.getRandomValues(new Uint32Array(4)).join("-");

const controlsOf = (form) => [...form.elements].filter((control) => control.name && control.name !== "preset");

function showValues(form) {
  for (const slider of form.querySelectorAll("[type=range]")) slider.previousElementSibling.value = slider.value;
}

function applyPreset(form, name) {
  form.preset.value = name;
  for (const control of controlsOf(form)) {
    control.value = presets[name][control.name] ?? (control.type === "range" ? 0 : "");
    control.dataset.preset = control.value;
  }
  showValues(form);
}

function changesOf(form) {
  const changed = controlsOf(form).filter((control) => control.value !== control.dataset.preset);
  return Object.fromEntries(changed.map(({ name, options, value }) => [name, options ? value : Number(value)]));
}

function history() {
  const persona = byId("persona").value.trim();
  const messages = persona ? [{ role: "system", content: persona }] : [];
  for (const { said, row, texts } of exchanges) {
    const reply = texts[row.querySelector(":checked")?.value ?? 0];
    if (reply === null) continue; // A blocked exchange stays out of the history.
    messages.push({ role: "user", content: said });
    if (reply) messages.push({ role: "assistant", content: reply });
  }
  return messages;
}

async function* chunksOf(response) {
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let unread = "";
  for (let piece; !(piece = await reader.read()).done; ) {
    const events = (unread + piece.value).split("\n\n");
    unread = events.pop();
    for (const data of events.map((event) => event.replace(/^data: /, ""))) {
      if (data === "[DONE]") return;
      const chunk = JSON.parse(data);
      if (chunk.error) throw new Error(chunk.error.message);
      yield chunk;
    }
  }
  throw new TypeError("The stream has ended early.");
}

function keepingInView(change) {
  const scroller = byId("scroller");
  const wasAtEnd = scroller.scrollHeight - scroller.scrollTop - scroller.clientHeight < 60;
  change();
  if (wasAtEnd) scroller.scrollTop = scroller.scrollHeight;
}

function factList(facts) {
  const items = facts.map((fact) => element("li", {}, fact));
  return element("div", { className: "facts" }, word("facts"), element("ul", {}, ...items));
}

async function answer(exchange, side, messages, signal) {
  const form = strategies[side], changes = changesOf(form), started = performance.now();
  const text = element("div", { className: "text" });
  const footer = element("footer", {}, word(form.preset.value), ...(Object.keys(changes).length ? [word("changed")] : []));
  const card = element("article", { className: "reply", ariaBusy: "true" }, text, footer);
  const notes = [];
  let lastPiece = "";
  exchange.row.append(card);
  try {
    const facts = byId("facts").value.split("\n").map((line) => line.trim()).filter(Boolean);
    const request = { messages, facts, stream: true, cache_salt: cacheSalt, preset: form.preset.value, ...changes };
    for await (const { choices: [choice], dropped_turns: dropped, filtered_turns: filtered } of chunksOf(await post("v1/chat/completions", request, signal))) {
      exchange.texts[side] = (exchange.texts[side] ?? "") + (choice.delta.content ?? "");
      keepingInView(() => (text.textContent = exchange.texts[side]));
      if (choice.delta.content) lastPiece = choice.delta.content;
      if (choice.finish_reason === "length") notes.push(word("length"));
      if (choice.finish_reason === "content_filter") [text.textContent, exchange.texts[side]] = [lastPiece.trim(), null];
      if (choice.source && choice.source !== "generated") notes.push(word(`from_${choice.source}`));
      if (choice.facts?.length) keepingInView(() => text.after(factList(choice.facts)));
      if (choice.finish_reason && dropped) notes.push(element("span", {}, word("dropped"), ` ${dropped}`));
      if (choice.finish_reason && filtered) notes.push(word("filtered"));
    }
    notes.unshift(element("span", {}, `${((performance.now() - started) / 1000).toFixed(2)} s`));
  } catch (error) {
    if (signal.aborted) notes.push(word("stopped"));
    else text.after(element("div", { className: "error", role: "alert" }, error instanceof TypeError ? word("lost") : error.message));
    if (error.status === 401) showSettings(true), byId("key").focus();
  }
  if (exchange.row.children.length > 1) {
    const radio = element("input", { type: "radio", name: exchange.name, value: side, checked: side === 0 });
    notes.push(element("label", {}, radio, word("keep")));
  }
  keepingInView(() => footer.append(...notes));
  card.ariaBusy = "false";
}

function showState() {
  byId("welcome").hidden = exchanges.length > 0;
  byId("regenerate").hidden = Boolean(underWay) || !exchanges.length;
  byId("stop").hidden = !underWay;
  byId("send").hidden = Boolean(underWay);
}

async function answerLast() {
  const exchange = exchanges.at(-1), controller = (underWay = new AbortController());
  exchange.texts = [];
  exchange.row.replaceChildren();
  showState();
  const messages = history(), sides = strategies[1].hidden ? [0] : [0, 1];
  const answers = sides.map((side) => answer(exchange, side, messages, controller.signal));
  byId("scroller").scrollTop = byId("scroller").scrollHeight;
  await Promise.all(answers);
  if (underWay === controller) underWay = null;
  showState();
}

function say(said) {
  for (const radio of byId("turns").querySelectorAll("input")) radio.disabled = true;
  const row = element("div", { className: "replies" });
  exchanges.push({ said, row, texts: [], name: `exchange-${exchanges.length}` });
  byId("turns").append(element("div", { className: "said text" }, said), row);
  answerLast();
}

function showSettings(shown) {
  byId("settings").hidden = !shown;
  byId("show-settings").ariaExpanded = shown;
}

byId("composer").onsubmit = (event) => {
  event.preventDefault();
  const said = byId("message").value.trim();
  if (!said || underWay) return;
  byId("message").value = "";
  say(said);
};
byId("stop").onclick = () => underWay?.abort();
byId("regenerate").onclick = answerLast;
byId("new").onclick = () => {
  underWay?.abort();
  [exchanges, underWay] = [[], null];
  byId("turns").replaceChildren();
  showState();
};
byId("compare").onclick = () => {
  strategies[1].hidden = !strategies[1].hidden;
  byId("compare").ariaPressed = !strategies[1].hidden;
  strategies[0].querySelector("details").open = strategies[1].hidden;
};
byId("show-settings").onclick = () => showSettings(byId("settings").hidden);
for (const opener of byId("welcome").querySelectorAll("button")) opener.onclick = () => say(opener.textContent);
strategies.forEach((form, side) => {
  applyPreset(form, side ? "sampling" : document.body.dataset.defaultPreset);
  form.oninput = (event) => (event.target === form.preset ? applyPreset(form, form.preset.value) : showValues(form));
  form.onsubmit = (event) => event.preventDefault();
});
submitOnEnter(byId("message"));
showSettings(matchMedia("(min-width: 50rem)").matches);
