// The filled text, and the popover that changes one fill. Text enters the DOM only as text nodes.

import { callServer, getSearchSettings, showError, showMessage } from "./api.js";
import { loadItem, saveItem } from "./storage.js";

const RESULT_KEY = "ilm-result";
const POPOVER_GAP = 6;
const MAX_POPOVER_FRACTION = 0.7; // of the viewport's height

const filledText = document.querySelector("#filled");
const popover = document.querySelector("#alternatives");
const optionList = document.querySelector("#options");
const moreButton = document.querySelector("#more");

// { source, segments, fills, acceptedTexts }, where each fill has:
//   text          the selected text
//   original      the text that the blank replaced, or null
//   selections    every text that has been selected, which stays available
//   alternatives  the server's fills for `context`
//   context       the other fills when `alternatives` was requested
export let result = JSON.parse(loadItem(RESULT_KEY));
let openFill = null;
let reservedHeight = 0;
// One request runs at a time, so that opening several fills does not queue work on the server.
let isLoading = false;

export function saveResult() {
  saveItem(RESULT_KEY, JSON.stringify(result));
}

export function setResult(source, { segments, fills }) {
  popover.hidePopover();
  reservedHeight = 0;
  result = { source, segments, fills, acceptedTexts: [] };
  for (const fill of fills) {
    fill.selections = [fill.text];
    fill.context = fill.alternatives.length ? getContext(fill) : null;
  }
  saveResult();
  renderResult();
}

export function getResultText() {
  return result.segments.map((segment, index) => segment + (result.fills[index]?.text ?? "")).join("");
}

function getContext(fill) {
  return JSON.stringify(result.fills.map((other) => (other === fill ? null : other.text)));
}

function getMark(fill) {
  return filledText.children[result.fills.indexOf(fill)];
}

function listOptions(fill) {
  const originals = fill.original === null ? [] : [fill.original];
  const selections = fill.selections.filter((text) => !fill.alternatives.includes(text));
  return [...new Set([...originals, ...selections, ...fill.alternatives])];
}

function createElement(tag, properties) {
  return Object.assign(document.createElement(tag), properties);
}

// A button element cannot wrap across lines as inline text does, so a mark takes its role.
function createMark(fill) {
  return createElement("mark", {
    textContent: fill.text,
    role: "button",
    tabIndex: 0,
    ariaHasPopup: "dialog",
    ariaExpanded: "false",
    onclick: () => openPopover(fill),
    onkeydown(event) {
      if (["Enter", " ", "ArrowDown"].includes(event.key)) {
        event.preventDefault();
        openPopover(fill);
      }
    },
  });
}

function renderResult() {
  const nodes = result.fills.flatMap((fill, index) => [result.segments[index], createMark(fill)]);
  filledText.replaceChildren(...nodes, result.segments.at(-1));
  document.querySelector("#result").hidden = false;
  showMessage("result");
}

function createOption(fill, text) {
  const option = createElement("button", {
    value: text,
    ariaCurrent: String(text === fill.text),
    onclick: () => selectOption(fill, text),
  });
  option.append(createElement("bdi", { textContent: text }));
  if (text === fill.original) option.append(createElement("small", { textContent: "original" }));
  return option;
}

// Options are only appended while the popover is open, so none moves under the pointer.
function appendOptions(fill) {
  const listedTexts = [...optionList.children].map((option) => option.value);
  const texts = listOptions(fill).filter((text) => !listedTexts.includes(text));
  optionList.append(...texts.map((text) => createOption(fill, text)));
}

function selectOption(fill, text) {
  fill.text = text;
  if (!fill.selections.includes(text)) fill.selections.push(text);
  popover.hidePopover();
  getMark(fill).textContent = text;
  getMark(fill).focus();
  showMessage("result");
  saveResult();
}

// The popover starts below the fill's last line, and stays within the width of the text.
function positionPopover() {
  if (!openFill) return;
  const line = [...getMark(openFill).getClientRects()].at(-1);
  const maxLeft = filledText.getBoundingClientRect().right - popover.offsetWidth;
  popover.style.left = `${scrollX + Math.max(0, Math.min(line.left, maxLeft))}px`;
  popover.style.top = `${scrollY + line.bottom + POPOVER_GAP}px`;
  // If the page shrank when the popover closes, it would scroll in the middle of a click.
  reservedHeight = Math.max(reservedHeight, scrollY + line.bottom + innerHeight * MAX_POPOVER_FRACTION);
  document.documentElement.style.minHeight = `${reservedHeight}px`;
}

function openPopover(fill) {
  popover.hidePopover();
  openFill = fill;
  const isOutdated = fill.context !== getContext(fill);
  if (isOutdated) Object.assign(fill, { alternatives: [], context: null });
  optionList.replaceChildren();
  appendOptions(fill);
  showMessage("alternatives");
  getMark(fill).ariaExpanded = "true";
  popover.showPopover({ source: getMark(fill) });
  positionPopover();
  optionList.querySelector("[aria-current=true]").focus();
  popover.classList.toggle("incomplete", isOutdated);
  popover.scrollIntoView({ block: "nearest" });
  if (isOutdated) loadAlternatives();
}

async function loadAlternatives() {
  showMessage("alternatives", "Searching…");
  if (isLoading) return;
  const fill = openFill;
  const context = getContext(fill);
  const isCurrent = () => result.fills.includes(fill) && context === getContext(fill);
  isLoading = true;
  moreButton.ariaDisabled = "true";
  try {
    const alternatives = await callServer("alternatives", {
      ...getSearchSettings(),
      source: result.source,
      fills: result.fills.map(({ text }) => text),
      index: result.fills.indexOf(fill),
      excluded: listOptions(fill),
    });
    if (isCurrent()) {
      fill.alternatives.push(...alternatives);
      fill.context = context;
      saveResult();
      if (fill === openFill) showAlternatives(alternatives.length);
    }
  } catch (error) {
    if (fill === openFill) showError("alternatives", error.message);
  }
  isLoading = false;
  moreButton.ariaDisabled = "false";
  if (openFill && !(fill === openFill && isCurrent())) {
    if (openFill.context === null) loadAlternatives();
    else showMessage("alternatives");
  }
}

function showAlternatives(newCount) {
  appendOptions(openFill);
  showMessage("alternatives", newCount ? "" : "No other fill was found. Try a higher Variety.");
  if (document.activeElement === moreButton) optionList.scrollTop = optionList.scrollHeight;
}

popover.addEventListener("beforetoggle", ({ newState }) => {
  if (newState === "closed") {
    const mark = getMark(openFill);
    mark.ariaExpanded = "false";
    openFill = null;
    if (popover.contains(document.activeElement)) mark.focus({ preventScroll: true });
  }
});
popover.addEventListener("keydown", (event) => {
  const step = { ArrowDown: 1, ArrowUp: -1 }[event.key];
  if (step) {
    event.preventDefault();
    const buttons = [...popover.querySelectorAll("button")];
    buttons.at((buttons.indexOf(event.target) + step) % buttons.length).focus();
  }
});
document.addEventListener("focusin", ({ target }) => {
  if (openFill && !popover.contains(target)) popover.hidePopover();
});
moreButton.addEventListener("click", loadAlternatives);
new ResizeObserver(positionPopover).observe(document.body);

if (result) renderResult();
