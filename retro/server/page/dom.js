// Text from the model or the database only ever enters the page as text nodes.

export const byId = (id) => document.getElementById(id);

export function element(tag, className, ...children) {
  const made = Object.assign(document.createElement(tag), { className });
  made.append(...children);
  return made;
}

export function button(className, label, onclick) {
  return Object.assign(element("button", className, label), { type: "button", onclick });
}

export function statusLine(text) {
  return Object.assign(element("p", "status", text), { role: "status" });
}

export function warn(status, text) {
  status.textContent = text;
  status.classList.add("warning");
}

export function showError(error) {
  byId("error").textContent = error?.message ?? "";
  if (error?.status === 401) {
    byId("key-form").hidden = false;
    byId("key").focus();
    byId("key").select();
  }
}

// Why a text ended before the server had finished it.
export function unfinished(signal) {
  return signal.aborted ? "Stopped before the end." : "Interrupted before the end.";
}

// Run `task(signal)` when `form` is sent, one at a time, until it ends or Stop is pressed.
export function runOnSubmit(form, isSendKey, task) {
  const { send, stop, text } = form.elements;
  text.onkeydown = (event) => {
    if (event.key !== "Enter" || event.isComposing || !isSendKey(event)) return;
    event.preventDefault();
    form.requestSubmit();
  };
  form.onsubmit = async (event) => {
    event.preventDefault();
    if (send.disabled) return;
    const controller = new AbortController();
    stop.onclick = () => controller.abort();
    [send.disabled, stop.disabled] = [true, false];
    showError(null);
    try {
      await task(controller.signal);
    } catch (error) {
      if (!controller.signal.aborted) showError(error);
    } finally {
      controller.abort(); // any call of the task's that is still open
      [send.disabled, stop.disabled] = [false, true];
    }
  };
}
