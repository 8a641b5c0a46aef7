// The view for completions: one prompt, continued with retrieval on and off.

import { stream } from "./api.js";
import { byId, element, runOnSubmit, statusLine, unfinished, warn } from "./dom.js";

const WORD = /([\p{L}\p{N}_]+)/u;
const form = byId("complete-form");
const fields = form.elements;
let retrieves = false;
let selected = null; // the chunk whose passages are open

// One completion, shown as its complete chunks and the text after them.
class Output {
  waiting = []; // chunks that came before their text did
  chunked = 0; // the characters that are in chunks

  constructor({ id, title }, prompt) {
    this.text = prompt;
    this.promptLength = prompt.length;
    this.tail = element("span", "", ...this.pieces(0, prompt.length));
    this.status = statusLine("Writing…");
    this.hint = element("p", "note", id === "on" ? "Nothing was retrieved." : "");
    const legend = [element("span", "given", "Prompt"), " · ", element("span", "written", "Output")];
    const header = element("header", "", element("h2", "", title), element("span", "note", ...legend));
    const text = element("div", "text", this.tail);
    this.box = Object.assign(element("section", "", header, text, this.status), { id });
  }

  pieces(start, end) {
    const split = Math.min(Math.max(this.promptLength, start), end);
    return [
      element("span", "given", this.text.slice(start, split)),
      element("span", "written", this.text.slice(split, end)),
    ].filter((piece) => piece.textContent);
  }

  add({ text, chunks, sources, finish_reason: finishReason }) {
    this.text += text;
    this.waiting.push(...chunks.map((chunk, place) => [chunk.length, sources[place]]));
    while (this.waiting.length) {
      const [length, passages] = this.waiting[0];
      if (this.chunked + length > this.text.length && !finishReason) break;
      this.waiting.shift();
      this.addChunk(length, passages);
    }
    this.tail.replaceChildren(...this.pieces(this.chunked, this.text.length));
    if (finishReason === "length") this.status.textContent = "Cut off at the limit of new tokens.";
    else if (finishReason) this.status.textContent = "The model ended the text.";
  }

  addChunk(length, passages) {
    const span = element("span", "", ...this.pieces(this.chunked, this.chunked + length));
    this.chunked += length;
    this.tail.before(span);
    if (!passages.length || !span.textContent) return;
    Object.assign(span, { className: "chunk", tabIndex: 0, role: "button", ariaExpanded: false });
    span.onclick = () => select(span, passages);
    span.onkeydown = (event) => {
      if (event.key !== "Enter" && event.key !== " ") return;
      event.preventDefault();
      span.click();
    };
    this.hint.textContent = "Select a shaded chunk to see what it found.";
  }

  async follow(events, signal) {
    try {
      for await (const { choices } of events) this.add(choices[0]);
    } catch (error) {
      warn(this.status, unfinished(signal));
      throw error;
    } finally {
      this.box.append(this.hint);
    }
  }
}

// A chunk found its passages, and the text after it was written while reading them.
function select(span, passages) {
  deselect();
  selected = span;
  span.ariaExpanded = true;
  const around = span.textContent + span.nextSibling.textContent;
  const words = new Set(around.toLowerCase().split(WORD).filter((_, place) => place % 2));
  const marked = (piece) => (words.has(piece.toLowerCase()) ? element("mark", "", piece) : piece);
  byId("passages").replaceChildren(
    element("p", "note", "Marked words are in this chunk or the next, which read these passages."),
    ...passages.flatMap((passage) => [
      element("h3", "", passage.document),
      element("div", "text", ...passage.text.split(WORD).map(marked)),
    ]),
  );
  byId("sources").hidden = false;
  byId("passages").scrollTop = 0;
  byId("sources").focus({ preventScroll: true });
  span.scrollIntoView({ block: "nearest" });
}

function deselect() {
  if (selected) selected.ariaExpanded = false;
  byId("sources").hidden = true;
}

function close() {
  deselect();
  selected.focus();
}

async function generate(signal) {
  const asked = {
    prompt: fields.text.value,
    max_tokens: fields.tokens.valueAsNumber,
    temperature: fields.temperature.valueAsNumber,
    seed: fields.seed.valueAsNumber,
    align: true,
  };
  const sides = retrieves
    ? [{ id: "on", title: "Retrieval on" }, { id: "off", title: "Retrieval off", contexts: [] }]
    : [{ id: "off", title: "Completion" }];
  const streams = await Promise.all(
    sides.map(({ contexts }) => stream("completions", { ...asked, contexts }, signal)),
  );
  const outputs = sides.map((side) => new Output(side, asked.prompt));
  deselect();
  byId("outputs").replaceChildren(...outputs.map((output) => output.box));
  // One side goes on if the other fails.
  const ends = await Promise.allSettled(outputs.map((x, place) => x.follow(streams[place], signal)));
  const failed = ends.find((end) => end.status === "rejected");
  if (failed) throw failed.reason;
}

export function setUpCompletions(model) {
  retrieves = model.retrieves;
  byId("no-retrieval").hidden = retrieves;
}

runOnSubmit(form, (event) => event.ctrlKey || event.metaKey, generate);
byId("close").onclick = close;
byId("sources").onkeydown = (event) => {
  if (event.key === "Escape") close();
};
