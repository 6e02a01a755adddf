// The model, the key and the sampling settings. The key lives in its field alone.
import { listModels } from "./api.js";
import { byId } from "./dom.js";

const form = byId("settings");

export const apiKey = () => byId("key").value.trim();

// Settings that are left empty are left to the server.
export function makeRequest(messages) {
  const system = byId("system").value;
  const request = {
    model: byId("model").value,
    messages: system.trim() ? [{ role: "system", content: system }, ...messages] : messages,
  };
  for (const input of form.querySelectorAll("input[name]")) {
    if (input.value !== "") request[input.name] = input.valueAsNumber;
  }
  return request;
}

// Points out a wrong setting, if there is one.
export function checkSettings() {
  if (!form.checkValidity()) showPanel(true);
  return form.reportValidity();
}

// A wide screen shows it always.
function showPanel(shown) {
  document.body.classList.toggle("panel-open", shown);
  byId("toggle-panel").setAttribute("aria-expanded", shown);
}

function showNotice(text) {
  Object.assign(byId("notice"), { textContent: text, hidden: !text });
}

// A name without its owner or folder, which would fill a phone's screen, if no other is the same.
function labelOf(name, names) {
  const tail = (path) => path.split("/").findLast(Boolean) ?? path;
  return names.some((other) => other !== name && tail(other) === tail(name)) ? name : tail(name);
}

export async function loadModels() {
  const key = apiKey();
  const select = byId("model");
  try {
    const names = await listModels(key);
    const optionOf = (name) => new Option(labelOf(name, names), name, false, name === select.value);
    select.replaceChildren(...names.map(optionOf));
    showNotice("");
  } catch (error) {
    if (key !== apiKey()) return; // A later answer counts.
    if (error.status !== 401) return showNotice(error.message);
    showNotice(key ? "The server does not accept this API key." : "This server needs an API key.");
    showPanel(true);
    byId("key").focus();
  }
}

export function startSettings() {
  form.addEventListener("submit", (event) => event.preventDefault());
  byId("key").addEventListener("change", loadModels);
  byId("toggle-panel").addEventListener("click", () => {
    showPanel(!document.body.classList.contains("panel-open"));
  });
  byId("new-chat").addEventListener("click", () => showPanel(false));
  loadModels();
}
