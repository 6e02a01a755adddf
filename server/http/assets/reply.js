// Shows one reply as it comes: its reasoning, its text, and how fast it came.
import { element } from "./dom.js";

export class ReplyView {
  #text = new Text();
  #reasoning = new Text();
  #details = element(
    "details",
    "reasoning",
    element("summary", "", "Reasoning"),
    element("div", "text", this.#reasoning),
  );
  #stats = element("p", "stats");
  #startTime = performance.now();
  #firstTime;

  element = element(
    "article",
    "assistant",
    this.#details,
    element("div", "text", this.#text),
    this.#stats,
  );

  constructor() {
    this.#details.hidden = true;
    this.element.setAttribute("aria-busy", "true");
  }

  get text() {
    return this.#text.data;
  }

  add({ choices: [choice], usage }) {
    const { content, reasoning_content: reasoning } = choice.delta;
    if (reasoning) {
      if (this.#details.hidden) Object.assign(this.#details, { hidden: false, open: true });
      this.#reasoning.appendData(reasoning);
    }
    if (content) {
      if (!this.text) this.#details.open = false;
      this.#text.appendData(content);
    }
    this.#showSpeed(usage.completion_tokens);
    if (choice.finish_reason === "length") this.remark("cut at the limit");
  }

  remark(words) {
    this.#stats.append(this.#stats.textContent ? ` · ${words}` : words);
  }

  fail(message) {
    this.element.append(element("p", "error", message));
  }

  end() {
    this.element.setAttribute("aria-busy", "false");
  }

  // The first token ends the prompt's work, so the rate is that of the others.
  #showSpeed(numTokens) {
    const now = performance.now();
    this.#firstTime ??= now;
    const seconds = (now - this.#firstTime) / 1000;
    this.#stats.textContent = `${numTokens} ${numTokens === 1 ? "token" : "tokens"}`;
    if (seconds > 0.01) this.remark(`${((numTokens - 1) / seconds).toFixed(1)} tokens/s`);
    this.remark(`first after ${((this.#firstTime - this.#startTime) / 1000).toFixed(2)} s`);
  }
}
