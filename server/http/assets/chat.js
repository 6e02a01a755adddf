// The conversation: its history, and the box from which it goes on.
import { streamChat } from "./api.js";
import { byId, element } from "./dom.js";
import { ReplyView } from "./reply.js";
import { apiKey, checkSettings, makeRequest } from "./settings.js";

const question = byId("question");
const scroller = byId("scroller");
let history = [];
let running = null; // The AbortController of the reply that is coming.

function setRunning(controller) {
  running = controller;
  byId("send").hidden = Boolean(running);
  byId("stop").hidden = !running;
}

// Follows the end of the conversation, unless the reader has scrolled away from it.
function keepingUp(change) {
  const atEnd = scroller.scrollHeight - scroller.scrollTop - scroller.clientHeight < 40;
  change();
  if (atEnd) scroller.scrollTop = scroller.scrollHeight;
}

async function receive(messages, view) {
  setRunning(new AbortController());
  const { signal } = running;
  try {
    for await (const chunk of streamChat(makeRequest(messages), apiKey(), signal)) {
      keepingUp(() => view.add(chunk));
    }
  } catch (error) {
    keepingUp(() => (signal.aborted ? view.remark("stopped") : view.fail(error.message)));
  }
  view.end();
  setRunning(null);
}

// A question joins the history together with its answer. Without one it returns to the box.
async function ask(content) {
  const asked = { role: "user", content };
  const view = new ReplyView();
  byId("welcome").hidden = true;
  byId("turns").append(element("article", "user text", content), view.element);
  scroller.scrollTop = scroller.scrollHeight;
  await receive([...history, asked], view);
  if (!view.element.isConnected) return; // A new chat has begun.
  if (view.text) {
    history.push(asked, { role: "assistant", content: view.text });
  } else {
    question.value ||= content;
  }
}

function startAnew() {
  running?.abort();
  history = [];
  byId("turns").replaceChildren();
  byId("welcome").hidden = false;
  question.focus();
}

export function startChat() {
  byId("composer").addEventListener("submit", (event) => {
    event.preventDefault();
    const content = question.value;
    if (running || !content.trim() || !checkSettings()) return;
    question.value = "";
    question.focus();
    ask(content);
  });
  question.addEventListener("keydown", (event) => {
    if (event.key === "Escape") running?.abort();
    if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
    event.preventDefault();
    byId("composer").requestSubmit();
  });
  byId("stop").addEventListener("click", () => running?.abort());
  byId("new-chat").addEventListener("click", startAnew);
}
