// Finds out what the server can do, and opens the view that suits its model.

import { json, useKey } from "./api.js";
import { setUpQuestions } from "./ask.js";
import { setUpCompletions } from "./complete.js";
import { byId, showError } from "./dom.js";

const switches = byId("views").querySelectorAll("button");
let view = null;

function show(name) {
  view = name;
  for (const button of switches) {
    button.ariaPressed = button.value === name;
    byId(button.value).hidden = button.value !== name;
  }
  byId(name).querySelector("textarea").focus();
}

async function connect() {
  try {
    const { data: [model] } = await json("models");
    showError(null);
    byId("key-form").hidden = true;
    byId("model").textContent = model.id;
    byId("views").hidden = !model.chat;
    setUpQuestions(model);
    setUpCompletions(model);
    show(model.chat ? (view ?? "ask") : "complete");
  } catch (error) {
    showError(error);
  }
}

for (const button of switches) button.onclick = () => show(button.value);
byId("key-form").onsubmit = (event) => {
  event.preventDefault();
  useKey(byId("key").value);
  connect();
};
connect();
