// Connects the controls, the server and the results.

import { generateBatch, getJson, postFile } from "./api.js";
import { Controls } from "./controls.js";
import { History } from "./history.js";
import { getElement, showBatch } from "./results.js";

const adapter = await getJson("adapter");
const controls = new Controls(adapter);
const editHistory = new History(controls);
const imageActions = {
  selectSeed: (seed) => controls.setFields({ seed, count: 1 }),
  reuseImage: (name) => loadImage(getJson(`controls/${name}`), "the image"),
};

function showError(message) {
  Object.assign(getElement("error"), { textContent: message, hidden: !message });
}

async function loadImage(description, fileName) {
  try {
    const [image] = await Promise.all([description, controls.reference?.pending]);
    editHistory.saveSnapshot(true);
    controls.loadImage(image);
    showError("");
    controls.frame?.focus({ preventScroll: true }); // Ctrl+Z must not reach the prompt
  } catch (error) {
    showError(`Cannot load ${fileName}: ${error.message}`);
  }
  getElement("compose").scrollIntoView({ block: "nearest" });
}

function openFile(file) {
  if (file) loadImage(postFile("controls", file, adapter.max_megabytes), file.name);
}

/** A file is a reference photo, or an image to load if the adapter takes none. */
function handleDrag(event) {
  if (!event.dataTransfer.types.includes("Files")) return;
  event.preventDefault();
  document.body.classList.toggle("dropping", event.type === "dragover");
  if (event.type !== "drop") return;
  const [file] = event.dataTransfer.files;
  if (!controls.reference) return openFile(file);
  editHistory.saveSnapshot();
  controls.reference.uploadFile(file);
}

function showProgress({ step = 0, step_count = 0, batch }) {
  getElement("progress").value = step_count && step / step_count;
  getElement("status").textContent = step_count ? `step ${step} of ${step_count}` : "starting";
  if (!batch) return;
  const isNew = !getElement(batch.id);
  const article = showBatch(batch, imageActions);
  if (isNew) article.scrollIntoView({ block: "nearest" });
}

async function submitForm(event) {
  event.preventDefault();
  const [button, progressBar] = ["generate", "working"].map(getElement);
  if (button.hidden) return;
  const controller = new AbortController();
  getElement("stop").onclick = window.onpagehide = () => controller.abort();
  const hadFocus = document.activeElement === button;
  button.hidden = true;
  progressBar.hidden = false;
  showError("");
  showProgress({});
  try {
    await controls.reference?.pending;
    await generateBatch(controls.readRequest(), showProgress, controller.signal);
    if (controller.signal.aborted) await showBatches(); // an image may have finished since the last event
  } catch (error) {
    showError(error.message);
  }
  window.onpagehide = null;
  button.hidden = false;
  progressBar.hidden = true;
  if (hadFocus && document.activeElement === document.body) button.focus({ preventScroll: true });
}

async function showBatches() {
  for (const batch of await getJson("batches")) showBatch(batch, imageActions);
}

Object.assign(getElement("adapter"), { textContent: adapter.name, title: `on the base ${adapter.base}` });
getElement("request").addEventListener("submit", submitForm);
controls.fields.prompt.addEventListener("keydown", (event) => {
  if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
  event.preventDefault();
  getElement("request").requestSubmit();
});
for (const type of ["dragover", "dragleave", "drop"]) document.addEventListener(type, handleDrag);
getElement("open-image").addEventListener("click", () => getElement("image-file").click());
getElement("image-file").addEventListener("change", ({ target }) => {
  openFile(target.files[0]);
  target.value = "";
});
await showBatches();
document.querySelector("main").hidden = false;
