// A passage in its document. The server's offsets count code points, as `Array.from` does.

import { json } from "./api.js";
import { button, element, statusLine, warn } from "./dom.js";

const MARGINS = [250, 1500, 6000, 24000]; // characters either side; a call returns at most 65,536
const CHANGED = "The document has changed since. This is the passage as it was read.";
const GONE = "The document has been removed since. This is the passage as it was read.";

function marked({ text, start, support = [] }) {
  const characters = Array.from(text);
  const pieces = [];
  let shown = 0;
  for (const [from, to] of support.map((span) => span.map((offset) => offset - start))) {
    pieces.push(characters.slice(shown, from).join(""));
    pieces.push(element("mark", "", characters.slice(from, to).join("")));
    shown = to;
  }
  return element("span", "quoted", ...pieces, characters.slice(shown).join(""));
}

function heading({ document, line, page, metadata: { title } }) {
  const place = page ? `${document}, page ${page}` : `${document}, line ${line}`;
  if (typeof title !== "string" || !title) return [place];
  return [element("b", "", title), " ", element("span", "note", place)];
}

function links({ metadata: { url } }) {
  if (typeof url !== "string" || !/^https?:\/\//i.test(url)) return [];
  const link = element("a", "", url);
  return [Object.assign(link, { href: url, target: "_blank", rel: "noopener noreferrer" })];
}

// Return the text around a passage, or null if the passage is no longer in its place.
async function surroundings({ document, text, start, end }, margin) {
  const part = await json("document", {
    document,
    start: Math.max(0, start - margin),
    end: end + margin,
  });
  const characters = Array.from(part.text);
  const [from, to] = [start - part.start, end - part.start];
  if (characters.slice(from, to).join("") !== text) return null;
  return {
    before: (part.start > 0 ? "…" : "") + characters.slice(0, from).join(""),
    after: characters.slice(to).join("") + (part.end < part.length ? "…" : ""),
    isWhole: part.start === 0 && part.end === part.length,
  };
}

// Return a card that loads the text around `passage` when it is opened. A citation has a `number`.
export function passageCard(passage, number) {
  const quoted = marked(passage);
  const text = element("div", "document", quoted);
  Object.assign(text, { tabIndex: 0, role: "group", ariaLabel: `Text of ${passage.document}` });
  const status = statusLine("");
  const more = button("", "Show more", widen);
  const badge = number ? [element("span", "number", number)] : [];
  const summary = element("summary", "", ...badge, ...heading(passage));
  const footer = element("div", "controls", more, ...links(passage), status);
  const card = element("details", number ? "passage citation" : "passage", summary, text, footer);
  let step = 0;
  let isLoading = false;

  function centre() {
    const target = quoted.querySelector("mark") ?? quoted;
    text.scrollTop = target.offsetTop - text.clientHeight / 3;
  }

  function showAlone(why) {
    text.replaceChildren(quoted);
    more.hidden = true;
    warn(status, why);
  }

  async function widen() {
    if (isLoading) return;
    isLoading = true;
    try {
      const around = await surroundings(passage, MARGINS[step]);
      if (!around) return showAlone(CHANGED);
      text.replaceChildren(around.before, quoted, around.after);
      text.classList.toggle("wide", step > 0);
      step += 1;
      more.hidden = around.isWhole || step === MARGINS.length;
      Object.assign(status, { className: "status", textContent: "" });
    } catch (error) {
      if (error.status === 404) showAlone(GONE);
      else warn(status, error.message);
    } finally {
      isLoading = false;
      centre();
    }
  }

  card.ontoggle = () => {
    if (!card.open) return;
    centre();
    if (step === 0) widen();
  };
  // Not on toggling, as citations open by themselves while the answer is being read.
  summary.onclick = () => requestAnimationFrame(() => card.scrollIntoView({ block: "nearest" }));
  return card;
}
