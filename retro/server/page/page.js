// Text from the model or the database only ever enters the page as text nodes.

const WORD = /([\p{L}\p{N}_]+)/u;
const byId = (id) => document.getElementById(id);
let running = null; // the AbortController of the call that is streaming

function element(tag, className, ...children) {
  const made = Object.assign(document.createElement(tag), { className });
  made.append(...children);
  return made;
}

async function call(path, options = {}) {
  const key = byId("key").value;
  const headers = { "Content-Type": "application/json" };
  if (key) headers.Authorization = `Bearer ${key}`;
  const response = await fetch(`v1/${path}`, { ...options, headers });
  if (response.status === 401) {
    byId("key-label").hidden = false;
    throw new Error("Enter the server's API key.");
  }
  if (!response.ok) throw new Error((await response.json()).error.message);
  return response;
}

async function* events(response) {
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let rest = "";
  for (let read = await reader.read(); !read.done; read = await reader.read()) {
    const lines = (rest + read.value).split("\n\n");
    rest = lines.pop();
    for (const data of lines.map((line) => line.slice("data: ".length))) {
      if (data === "[DONE]") return;
      const event = JSON.parse(data);
      if (event.error) throw new Error(event.error.message);
      yield event;
    }
  }
  throw new Error("The connection was lost.");
}

// One completion, shown as its complete chunks and the text after them.
class Output {
  constructor(section) {
    this.tail = document.createTextNode("");
    this.text = "";
    this.chunked = 0; // characters, which a long prompt's chunks may bring before its text does
    this.box = section.querySelector(".text");
    this.box.replaceChildren(this.tail);
    section.hidden = false;
  }

  add(text, chunks, sources) {
    this.text += text;
    chunks.forEach((chunk, number) => {
      this.chunked += chunk.length;
      this.tail.before(this.span(chunk, sources[number]));
    });
    this.tail.data = this.text.slice(this.chunked);
  }

  span(text, passages) {
    const span = element("span", passages.length ? "chunk" : "", text);
    if (!passages.length) return span;
    Object.assign(span, { tabIndex: 0, role: "button", ariaPressed: "false" });
    span.onclick = () => select(span, passages);
    span.onkeydown = (event) => event.key === "Enter" && select(span, passages);
    return span;
  }
}

// A chunk found its passages, and the text after it was written while reading them.
function select(span, passages) {
  for (const chunk of document.querySelectorAll(".chunk")) chunk.ariaPressed = chunk === span;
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
}

function showRetrieved(hasPassages) {
  byId("on").querySelector("h2").textContent = hasPassages ? "With retrieval" : "Nothing was retrieved";
  byId("sources").hidden = !hasPassages;
}

let lastAsked = null;

async function generate() {
  running?.abort();
  const controller = (running = new AbortController());
  const [retrieves, isChat, prompt] = [byId("retrieval").checked, byId("chat").checked, byId("prompt").value];
  const asked = {
    ...(isChat ? { messages: [{ role: "user", content: prompt }] } : { prompt }),
    echo: true,
    max_tokens: byId("tokens").valueAsNumber,
    temperature: byId("temperature").valueAsNumber,
    seed: byId("seed").valueAsNumber,
    align: true,
    stream: true,
  };
  if (JSON.stringify(asked) !== lastAsked) { // the other output is no longer comparable
    for (const id of ["on", "off", "sources"]) byId(id).hidden = true;
  }
  lastAsked = JSON.stringify(asked);
  if (retrieves) {
    showRetrieved(false);
    byId("passages").replaceChildren(element("p", "note", "Select a shaded chunk to see what it found."));
  }
  const output = new Output(byId(retrieves ? "on" : "off"));
  byId("error").textContent = "";
  byId("stop").disabled = false;
  try {
    const body = JSON.stringify(retrieves ? asked : { ...asked, contexts: [] });
    const path = isChat ? "chat/completions" : "completions";
    const response = await call(path, { method: "POST", body, signal: controller.signal });
    for await (const { choices: [choice] } of events(response)) {
      output.add(choice.text ?? choice.delta.content, choice.chunks, choice.sources);
      if (choice.sources.some((passages) => passages.length)) showRetrieved(true);
    }
  } catch (error) {
    if (!controller.signal.aborted) byId("error").textContent = error.message;
  } finally {
    if (running === controller) byId("stop").disabled = true;
  }
}

async function showModel() {
  try {
    const { data: [model] } = await (await call("models")).json();
    byId("model").textContent = model.id;
    byId("chat-label").hidden = !model.chat;
    byId("retrieval-label").hidden = !model.retrieves;
    byId("no-retrieval").hidden = model.retrieves;
    byId("error").textContent = "";
  } catch (error) {
    byId("error").textContent = error.message;
  }
}

byId("form").onsubmit = (event) => {
  event.preventDefault();
  generate();
};
byId("prompt").onkeydown = (event) => {
  if (event.key === "Enter" && (event.ctrlKey || event.metaKey)) byId("form").requestSubmit();
};
byId("retrieval").onchange = () => lastAsked && byId("form").requestSubmit();
byId("stop").onclick = () => running.abort();
byId("key").onchange = showModel;
showModel();
