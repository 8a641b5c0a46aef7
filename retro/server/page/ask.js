// The view for questions: a conversation, with the passages behind each answer.

import { stream } from "./api.js";
import { button, byId, element, runOnSubmit, statusLine, unfinished, warn } from "./dom.js";
import { passageCard } from "./passage.js";

const form = byId("ask-form");
const fields = form.elements;
let searches = false;
let canThink = false;
let conversation = [];

// A question and its answer.
class Turn {
  text = "";
  thinking = null; // its paragraph, once the model has thought
  passages = [];
  citations = [];
  finishReason = null;

  constructor(question) {
    this.answer = element("p", "answer");
    this.status = statusLine(searches ? "Searching and reading…" : "Reading…");
    this.box = element("article", "turn", element("h2", "", question), this.answer, this.status);
    this.answer.ariaBusy = true; // or a screen reader would read it anew for each word
  }

  add({ choices: [choice], passages, citations }) {
    const { content, reasoning } = choice.delta;
    if (reasoning) this.think(reasoning);
    if (!this.text) this.status.textContent = this.thinking && !content ? "Thinking…" : "Writing…";
    this.text += content;
    this.answer.textContent = this.text.trim();
    this.passages.push(...passages);
    this.citations.push(...citations);
    this.finishReason ??= choice.finish_reason;
  }

  think(text) {
    if (!this.thinking) {
      this.thinking = element("p", "");
      this.answer.before(element("details", "thinking", element("summary", "", "Thinking"), this.thinking));
    }
    this.thinking.append(text);
  }

  finish() {
    if (this.thinking && !this.text && this.finishReason === "length") {
      this.end("No answer: the limit of new tokens ran out while the model was thinking. Raise it under Options.");
      this.list("Read", this.passages);
      return;
    }
    const warnings = [];
    if (this.finishReason === "length") warnings.push("Cut off at the limit of new tokens.");
    if (!this.text.trim()) warnings.push("The model wrote no answer.");
    if (searches && !this.passages.length) {
      warnings.push("Unsupported: nothing was found in the documents.");
    } else if (searches && !this.citations.length) {
      warnings.push("Unsupported: no passage supports this answer.");
    }
    this.end(warnings.join(" "));
    this.cite();
    const isCited = (x) => this.citations.some((y) => x.document === y.document && x.start === y.start);
    const others = this.passages.filter((passage) => !isCited(passage));
    this.list(this.citations.length ? "Also read" : "Read, not supporting", others);
  }

  breakOff(why) {
    this.end(searches ? `${why} This text was not checked against the documents.` : why);
    this.list("Read", this.passages);
  }

  end(warning) {
    this.answer.ariaBusy = false;
    this.status.textContent = "";
    if (warning) warn(this.status, warning);
  }

  cite() {
    if (this.citations.length) this.box.append(element("h3", "", "Citations"));
    this.citations.forEach((citation, place) => {
      const card = Object.assign(passageCard(citation, place + 1), { open: true });
      const marker = button("number", place + 1, () => {
        card.open = true;
        card.querySelector("summary").focus({ preventScroll: true });
        card.scrollIntoView({ block: "nearest" });
      });
      marker.ariaLabel = `Citation ${place + 1}`;
      this.answer.append(marker);
      this.box.append(card);
    });
  }

  list(title, passages) {
    if (!passages.length) return;
    this.box.append(element("h3", "", title), ...passages.map((passage) => passageCard(passage)));
  }
}

function options() {
  const number = (field) => (field.value ? field.valueAsNumber : undefined);
  return {
    max_tokens: number(fields.tokens),
    temperature: number(fields.temperature),
    k: number(fields.k),
    rerank: fields.rerank.checked,
    chat_template_kwargs: canThink ? { enable_thinking: fields.think.checked } : undefined,
  };
}

function showProgress() {
  const hasTurns = byId("turns").hasChildNodes();
  byId("afresh").hidden = !hasTurns;
  fields.text.placeholder = hasTurns ? "Ask a follow-up." : "Type a question. Enter sends it.";
}

async function ask(signal) {
  const question = fields.text.value.trim();
  if (!question) return;
  const messages = [...conversation, { role: "user", content: question }];
  const turn = new Turn(question);
  byId("turns").append(turn.box);
  if (turn.box.previousSibling) turn.box.scrollIntoView();
  fields.text.value = "";
  showProgress();
  try {
    const events = await stream("chat/completions", { messages, ...options() }, signal);
    for await (const event of events) turn.add(event);
  } catch (error) {
    if (turn.text || turn.thinking) {
      turn.breakOff(unfinished(signal));
    } else if (turn.box.isConnected) {
      turn.box.remove();
      fields.text.value ||= question; // to be sent again
      showProgress();
    }
    throw error;
  }
  turn.finish();
  // Some chat templates refuse an empty message.
  const content = turn.text.trim();
  if (content) conversation = [...messages, { role: "assistant", content }];
}

export function setUpQuestions(model) {
  searches = model.searches;
  for (const part of document.querySelectorAll(".needs-documents")) part.hidden = !searches;
  byId("no-documents").hidden = searches;
  canThink = model.can_think;
  byId("think-option").hidden = !canThink;
  fields.think.checked = model.thinks_by_default;
}

runOnSubmit(form, (event) => !event.shiftKey, ask);
byId("afresh").onclick = () => {
  fields.stop.click();
  conversation = [];
  byId("turns").replaceChildren();
  showProgress();
  fields.text.focus();
};
// A browser cannot point at a wrong value that is folded away.
const folded = form.querySelector("details");
folded.addEventListener("invalid", () => (folded.open = true), { capture: true });
