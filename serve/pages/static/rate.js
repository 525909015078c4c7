import { byId, element, post, remembered, submitOnEnter, translator } from "./common.js";

const criteria = JSON.parse(document.body.dataset.criteria);
const word = translator({
  ...Object.fromEntries(Object.entries(criteria).map(([name, [, ...questions]]) => [name, questions])),
  language: ["中文", "English"],
  title: ["Rating", "人工评测"],
  name: ["Your name", "你的名字"],
  key: ["Access key", "访问密钥"],
  guide: [
    "Use the same name each time. Judge each reply by the turns before it. A reply that would fit almost anywhere is not specific, and neither is one that makes no sense.",
    "请每次使用同一个名字。请根据上文评判每条回复。放在哪里都适用的回复不算具体，说不通的回复也不算。",
  ],
  start: ["Start", "开始"],
  rated: ["rated:", "已评："],
  keys: ["Keys: Y or N, 1 to 5, A, B or T. ↑ and ↓ move, and Enter submits.", "按键：Y 或 N，1 至 5，A、B 或 T。↑ ↓ 移动，回车提交。"],
  submit: ["Submit", "提交"],
  done: ["Nothing is left to rate. Thank you.", "全部评完了，谢谢。"],
  message: ["Go on with the chat, or press Esc to rate it", "继续聊天，或按 Esc 开始评分"],
  send: ["Send", "发送"],
  turns: ["turns so far, of those wanted:", "已有轮次／要求轮次："],
  unanswered: ["This question is still open.", "这一题还没有回答。"],
  lost: ["The server cannot be reached. Your marks are kept: try again.", "连不上服务器。评分已保留，请重试。"],
  first: ["Speaker 1", "甲"],
  second: ["Speaker 2", "乙"],
  y: ["Yes", "是"],
  n: ["No", "否"],
  t: ["Tie", "持平"],
  a: ["A", "A"],
  b: ["B", "B"],
});
// The key for each choice, by how many choices there are.
const KEYS = { 2: "yn", 3: "abt", 5: "12345" };
const form = byId("task");
let task, isBusy;

const rater = () => byId("rater").value.trim();
const openFields = () => [...form.querySelectorAll("fieldset:enabled")];
const answers = () => Object.fromEntries([...form.querySelectorAll(":checked")].map((each) => [each.name, Number(each.value)]));
const opening = () => JSON.stringify([rater(), task.id, task.transcripts.map((each) => each.turns.slice(0, 2))]);

function focusOn(fieldset) {
  (fieldset?.querySelector(":checked") ?? fieldset?.querySelector("input") ?? byId("submit")).focus({ preventScroll: true });
  (fieldset ?? byId("submit")).scrollIntoView({ block: "nearest" });
}

const firstUnanswered = () => openFields().find((each) => !each.querySelector(":checked"));

function question({ name, criterion }) {
  const [choices] = criteria[criterion];
  const options = choices.map((value, at) => {
    const input = element("input", { type: "radio", name, value });
    input.dataset.key = KEYS[choices.length][at];
    return element("label", {}, input, word(input.dataset.key));
  });
  return element("fieldset", {}, word(criterion, "legend"), ...options);
}

const questionsAbout = (turn) => task.fields.filter((field) => field.turn === turn).map(question);

function transcript({ turns, rated }, side) {
  const heading = task.transcripts.length > 1 ? [element("h2", {}, "AB"[side])] : [];
  const bubbles = turns.map((text, turn) => {
    const speaker = element("small", { className: "muted" }, word(turn % 2 ? "second" : "first"));
    if (!rated.includes(turn)) return element("div", { className: "said" }, speaker, element("div", { className: "text" }, text));
    const marks = element("div", { className: "marks" }, ...questionsAbout(turn));
    return element("article", { className: "reply" }, speaker, element("div", { className: "text" }, text), ...(marks.children.length ? [marks] : []));
  });
  return element("section", { className: "dialogue" }, ...heading, ...bubbles);
}

// The draft outlives a reload, and a crash of the browser or the server.
function noteAnswers() {
  for (const { name, turn } of task.fields.filter((field) => field.criterion === "specific")) {
    const [yes, no] = form.elements[name], isNonsense = form.elements[`${turn}:sensible`].value === "0";
    const fieldset = no.closest("fieldset");
    if (isNonsense || fieldset.disabled) [yes.checked, no.checked] = [false, isNonsense];
    fieldset.disabled = isNonsense;
  }
  remembered("draft", JSON.stringify([opening(), answers()]));
}

function show(next) {
  task = next;
  byId("sign-in").hidden = true;
  [form.hidden, byId("done").hidden, byId("composer").hidden] = [!task, Boolean(task), !task?.wanted_turns];
  if (!task) return;
  const turns = task.transcripts[0].turns.length;
  const length = task.wanted_turns ? [" · ", word("turns"), ` ${turns}/${task.wanted_turns}`] : [];
  byId("about").replaceChildren(task.domain ?? "", ...length);
  byId("transcripts").replaceChildren(...task.transcripts.map(transcript));
  byId("overall").replaceChildren(...questionsAbout(null));
  const [draftOf, draft] = JSON.parse(remembered("draft") ?? "[]");
  for (const [name, value] of Object.entries(draftOf === opening() ? draft : {})) if (form.elements[name]) form.elements[name].value = value;
  noteAnswers();
  byId("scroller").scrollTop = turns < task.wanted_turns ? byId("scroller").scrollHeight : 0;
  if (turns < task.wanted_turns) byId("message").focus();
  else focusOn(firstUnanswered());
}

const call = async (route, body) => (await post(`api/${route}`, { rater: rater(), ...body })).json();

async function showNext() {
  const next = await call("next");
  [byId("who").textContent, byId("count").textContent, byId("progress").hidden] = [rater(), next.rated, false];
  show(next.task);
}

function onSubmit(name, act) {
  byId(name).onsubmit = async (event) => {
    event.preventDefault();
    if (isBusy) return;
    isBusy = document.body.ariaBusy = true;
    byId("problem").replaceChildren();
    await act().catch((error) => byId("problem").append(error instanceof TypeError ? word("lost") : error.message));
    isBusy = document.body.ariaBusy = false;
  };
}

onSubmit("sign-in", async () => {
  remembered("rater", rater());
  await showNext();
});
onSubmit("composer", async () => {
  if (!byId("message").value.trim()) return;
  const longer = await call("say", { task: task.id, text: byId("message").value });
  byId("message").value = "";
  show(longer);
});
onSubmit("task", async () => {
  if (firstUnanswered()) return focusOn(firstUnanswered()), byId("problem").append(word("unanswered"));
  await call("rate", { task: task.id, turns: task.transcripts.flatMap((each) => each.turns).length, answers: answers() });
  await showNext();
});

form.onchange = noteAnswers;
form.onkeydown = (event) => {
  if (event.ctrlKey || event.metaKey || event.altKey) return;
  const own = event.target.closest("fieldset"), place = own ? openFields().indexOf(own) : openFields().length;
  // With a Chinese input method on, only the code names the key.
  const key = event.key.length === 1 ? event.key.toLowerCase() : event.code.replace(/^(Key|Digit)/, "").toLowerCase();
  const choice = [...(own?.elements ?? [])].find((input) => input.dataset.key === key);
  if (choice) {
    choice.checked = true;
    noteAnswers();
  }
  if (choice || event.key === "ArrowDown") focusOn(openFields()[place + 1]);
  else if (event.key === "ArrowUp") focusOn(openFields()[Math.max(0, place - 1)]);
  else return;
  event.preventDefault();
};
byId("message").addEventListener("keydown", (event) => event.key === "Escape" && !event.isComposing && focusOn(firstUnanswered()));
submitOnEnter(byId("message"));
byId("rater").value = remembered("rater") ?? "";
