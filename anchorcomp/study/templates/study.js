"use strict";
const getElement = (id) => document.getElementById(id);
const queryAll = (selector) => [...document.querySelectorAll(selector)];
const study = JSON.parse(getElement("study").textContent);
const frames = queryAll(".frame"), noneButtons = queryAll(".none"), choiceButtons = queryAll(".choices button");
const STORAGE_KEY = `study-${study.id}`;
const pairCount = study.pairs.length;
// Screen indices: one for each pair of part 1, HALFWAY, one for each pair of part 2, and END.
const HALFWAY = pairCount, END = 2 * pairCount + 1;
// A press this soon after a navigation press, and this near it, is the second half of a double tap.
const DOUBLE_TAP_MS = 900, DOUBLE_TAP_PIXELS = 48;

let state = loadState();  // null until a rater starts
let navigationPress = null;  // the last pointer event that changed the screen

function loadState() {
  try {
    localStorage.setItem(STORAGE_KEY, localStorage.getItem(STORAGE_KEY) ?? "null");
    return JSON.parse(localStorage.getItem(STORAGE_KEY));
  } catch {
    getElement("storage-warning").hidden = false;
    return null;
  }
}

function updateState(edit) {
  edit();
  if (state) state.revision += 1;
  try {
    localStorage.setItem(STORAGE_KEY, JSON.stringify(state));
  } catch {
    getElement("storage-warning").hidden = false;
  }
  getElement("saved").textContent = "";
  renderScreen();
}

function shuffleItems(items) {
  const keys = crypto.getRandomValues(new Uint32Array(items.length));
  return items.map((item, i) => [keys[i], item]).sort((x, y) => x[0] - y[0]).map(([, item]) => item);
}

function createRater(name) {
  const getRandomBytes = (length) => [...crypto.getRandomValues(new Uint8Array(length))];
  const sides = getRandomBytes(pairCount);
  const answers = shuffleItems([...study.pairs.keys()]).map((pair, i) => (
    {pair, left: "ab"[sides[i] % 2], horizons: [null, null], better: null, follows: null}
  ));
  const rater = getRandomBytes(8).map((byte) => byte.toString(16).padStart(2, "0")).join("");
  return {rater, name, revision: 0, screen: 0, answers};
}

const isFirstPart = () => state.screen < HALFWAY;
const getAnswer = () => state.answers[state.screen % (pairCount + 1)];  // undefined halfway and at the end
const getQuestion = () => (isFirstPart() ? "better" : "follows");
const getImageIndex = (side) => (getAnswer().left === "a" ? side : 1 - side);
const getChoices = () => ["ab"[getImageIndex(0)], "tie", "ab"[getImageIndex(1)]];
const formatPercent = (fraction) => `${100 * fraction}%`;

function describeMissingAnswer() {
  if (!getAnswer()) return "";
  const side = [0, 1].find((side) => isFirstPart() && getAnswer().horizons[getImageIndex(side)] === null);
  if (side !== undefined) return `Mark the horizon of ${"AB"[side]}`;
  return getAnswer()[getQuestion()] === null ? "Choose an answer" : "";
}

function renderScreen() {
  getElement("welcome").hidden = Boolean(state);
  getElement("status").hidden = getElement("navigation").hidden = !state;
  getElement("pair").hidden = !(state && getAnswer());
  getElement("halfway").hidden = state?.screen !== HALFWAY;
  getElement("end").hidden = state?.screen !== END;
  if (!state) return;
  const number = `pair ${state.screen % (pairCount + 1) + 1} of ${pairCount}`;
  getElement("position").textContent = getAnswer() ? `Part ${isFirstPart() ? 1 : 2} of 2 · ${number}` : state.name;
  Object.assign(getElement("progress"), {max: END, value: state.screen});
  getElement("back").disabled = state.screen === 0 || state.screen === HALFWAY + 1;
  getElement("next").disabled = Boolean(describeMissingAnswer());
  getElement("next").hidden = state.screen === END;
  getElement("missing").textContent = describeMissingAnswer();
  if (getAnswer()) renderPair(study.pairs[getAnswer().pair]);
}

function renderPair(pair) {
  getElement("prompt").textContent = pair.prompt && `“${pair.prompt}”`;
  for (const part of queryAll("[data-part]")) part.hidden = (part.dataset.part === "look") !== isFirstPart();
  frames.forEach((frame, side) => {
    const image = frame.querySelector("img"), source = pair.images[getImageIndex(side)];
    if (image.getAttribute("src") !== source) image.src = source;
    renderMark(frame, side);
  });
  if (!isFirstPart()) renderRequest(pair);
  getElement("question").textContent = isFirstPart() ? "Which is the better image?" : "Which follows it more closely?";
  choiceButtons.forEach((button, i) => button.setAttribute("aria-pressed", getAnswer()[getQuestion()] === getChoices()[i]));
}

function renderMark(frame, side) {
  const y = getAnswer().horizons[getImageIndex(side)], mark = frame.querySelector(".mark");
  const marked = typeof y === "number";
  mark.hidden = !isFirstPart() || !marked;
  mark.style.top = marked ? formatPercent(y) : "";
  frame.tabIndex = isFirstPart() ? 0 : -1;
  frame.setAttribute("role", isFirstPart() ? "slider" : "presentation");
  frame.setAttribute("aria-valuetext", marked ? `${Math.round(100 * y)}% from the top` : "Not marked");
  noneButtons[side].setAttribute("aria-pressed", y === "none");
}

function renderRequest({horizon, box, layout}) {
  getElement("instructions").textContent = [
    horizon !== null && "The horizon should lie on the dashed line.",
    box && "The main subject should fill the dashed box.",
    layout && "Each thing should be where this map shows it, in any colour.",
    "Rate the composition only, however good the image is otherwise.",
  ].filter(Boolean).join(" ");
  for (const line of queryAll(".line")) {
    line.hidden = horizon === null;
    line.style.top = formatPercent(horizon);
  }
  for (const outline of queryAll(".box")) {
    outline.hidden = !box;
    if (box) outline.style.inset = [box[1], 1 - box[2], 1 - box[3], box[0]].map(formatPercent).join(" ");
  }
  getElement("layout").hidden = !layout;
  if (!layout) return;
  getElement("layout").querySelector("img").src = layout.map;
  getElement("layout").querySelector("ul").replaceChildren(...layout.legend.map(([name, colour]) => {
    const entry = Object.assign(document.createElement("li"), {textContent: name});
    entry.style.setProperty("--swatch", `rgb(${colour})`);
    return entry;
  }));
}

function setHorizon(side, y) {
  const value = typeof y === "number" ? Number(Math.min(Math.max(y, 0), 1).toFixed(4)) : y;
  if (isFirstPart()) updateState(() => { getAnswer().horizons[getImageIndex(side)] = value; });
}

function isDoubleTap(event) {
  return navigationPress !== null && event.timeStamp - navigationPress.timeStamp < DOUBLE_TAP_MS
    && Math.hypot(event.clientX - navigationPress.clientX, event.clientY - navigationPress.clientY) < DOUBLE_TAP_PIXELS;
}

function recordNavigationPress(event) {
  navigationPress = event.detail > 0 ? event : null;  // detail is 0 for a keyboard activation
}

function moveScreen(step, event) {
  recordNavigationPress(event);
  updateState(() => { state.screen += step; });
  getElement("position").focus();
  scrollTo(0, 0);
}

function saveAnswers() {
  const {rater, name, revision, answers} = state;
  const content = {format: study.format, version: study.version, study: study.id, rater, name, revision, answers};
  const link = document.createElement("a");
  link.href = URL.createObjectURL(new Blob([JSON.stringify(content, null, 1)], {type: "application/json"}));
  link.download = `answers-${study.id}-${rater.slice(0, 6)}.json`;
  link.click();
  getElement("saved").textContent = `Look for ${link.download} among your downloads.`;
}

frames.forEach((frame, side) => {
  const markHorizon = (event) => {
    if (pressedScreen !== state.screen) return;
    const {top, height} = frame.getBoundingClientRect();
    setHorizon(side, (event.clientY - top) / height);
  };
  // A finger that starts away from the line scrolls the page, and marks only if it was a tap.
  // A press belongs to the screen on which it began, even if another finger navigates before it ends.
  let dragging = false, pressedScreen = null;
  frame.onpointerdown = (event) => {
    pressedScreen = state.screen;
    dragging = event.button === 0 && (event.pointerType === "mouse" || event.target.matches(".mark"));
    if (!dragging) return;
    frame.setPointerCapture(event.pointerId);
    markHorizon(event);
  };
  const endPress = () => { dragging = false; pressedScreen = null; };
  frame.onpointermove = (event) => { if (dragging) markHorizon(event); };
  frame.onpointerup = (event) => {
    if (dragging || event.pointerType !== "mouse") markHorizon(event);
    endPress();
  };
  frame.onpointercancel = endPress;
  frame.onkeydown = (event) => {
    const step = {ArrowUp: -0.005, ArrowDown: 0.005, PageUp: -0.05, PageDown: 0.05}[event.key];
    if (!step || !isFirstPart()) return;
    event.preventDefault();
    const y = getAnswer().horizons[getImageIndex(side)];
    setHorizon(side, typeof y === "number" ? y + step : Number(step < 0));  // a new mark starts at an edge
  };
  noneButtons[side].onclick = () => setHorizon(side, "none");
});
choiceButtons.forEach((button, i) => {
  button.onclick = () => updateState(() => { getAnswer()[getQuestion()] = getChoices()[i]; });
});
getElement("welcome").onsubmit = (event) => {
  event.preventDefault();
  updateState(() => { state = createRater(getElement("name").value.trim()); });
};
getElement("welcome").querySelector("button").onclick = recordNavigationPress;
getElement("back").onclick = (event) => moveScreen(-1, event);
getElement("next").onclick = (event) => {
  // Leaving HALFWAY makes part 1 final, so a double tap must not skip it.
  if (state.screen !== HALFWAY || !isDoubleTap(event)) moveScreen(1, event);
};
// After navigation, an answer control can be under the pointer. A repeated tap must not reach it.
for (const type of ["pointerdown", "click"]) {
  getElement("pair").addEventListener(type, (event) => {
    if (isDoubleTap(event)) event.stopPropagation();
  }, {capture: true});
}
getElement("save").onclick = getElement("finish").onclick = saveAnswers;
getElement("another").onclick = () => {
  if (!confirm(`This saves the answers of ${state.name} as a file, and clears them from this browser.`)) return;
  saveAnswers();
  getElement("name").value = "";
  updateState(() => { state = null; });
};
addEventListener("storage", (event) => {  // the page is open in a second tab
  if (event.key !== STORAGE_KEY) return;
  state = JSON.parse(event.newValue);
  renderScreen();
});
document.documentElement.style.setProperty("--aspect-ratio", study.aspectRatio);
renderScreen();
