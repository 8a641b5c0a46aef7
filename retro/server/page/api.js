// Calls to the server. Each error that they throw has a message for people, and any HTTP `status`.

const UNREACHABLE = "The server cannot be reached. Check that it is running, and try again.";
const LOST = "The connection to the server was lost. Check that it is running, and try again.";
const NO_KEY = "This server needs an API key.";
const WRONG_KEY = "That API key is wrong. Check it, and try again.";

let key = "";

export function useKey(given) {
  key = given.trim();
}

function fail(message, status) {
  throw Object.assign(new Error(message), { status });
}

async function call(path, body, signal) {
  const headers = new Headers({ "Content-Type": "application/json" });
  try {
    if (key) headers.set("Authorization", `Bearer ${key}`);
  } catch {
    fail(WRONG_KEY, 401); // it has characters that no header can hold
  }
  const options = { method: body ? "POST" : "GET", headers, body: JSON.stringify(body), signal };
  const response = await fetch(`v1/${path}`, options).catch(() => fail(UNREACHABLE));
  if (response.ok) return response;
  const { status } = response;
  if (status === 401) fail(key ? WRONG_KEY : NO_KEY, status);
  const reason = (await response.json().catch(() => null))?.error?.message; // a proxy's has none
  fail(reason ? `The server says: ${reason}.` : `The server failed with status ${status}.`, status);
}

export async function json(path, body) {
  return (await call(path, body)).json().catch(() => fail(LOST));
}

async function* events(response) {
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let rest = "";
  while (true) {
    const { done, value } = await reader.read().catch(() => fail(LOST));
    if (done) fail(LOST);
    const lines = (rest + value).split("\n\n");
    rest = lines.pop();
    for (const data of lines.map((line) => line.slice("data: ".length))) {
      if (data === "[DONE]") return;
      const event = JSON.parse(data);
      if (event.error) fail(`The server says: ${event.error.message}.`);
      yield event;
    }
  }
}

// Return a stream's events once the first has come, so that a call that fails replaces nothing.
export async function stream(path, body, signal) {
  const rest = events(await call(path, { ...body, stream: true }, signal));
  const first = await rest.next();
  if (first.done) fail(LOST);
  return (async function* () {
    yield first.value;
    yield* rest;
  })();
}
