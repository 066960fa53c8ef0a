// The textarea, and the original text of each blank that a button inserted. Only a user's action
// writes to the textarea, so a late response cannot overwrite the draft.

import { loadItem, saveItem } from "./storage.js";

const TEXT_KEY = "ilm-draft";
const ORIGINALS_KEY = "ilm-originals";
const EXAMPLE = "Tom forgot his [word]. [sentence] He arrived at the [phrase] soaking wet.";
const MAX_HISTORY_LENGTH = 500;

export const textarea = document.querySelector("#draft");

// Each original is { start, end, text }: a blank's range in UTF-16 units, and the text it replaced.
// `originals` is sorted by start, and is never mutated, because `history` shares it.
let originals = JSON.parse(loadItem(ORIGINALS_KEY)) ?? [];
let previousText = loadItem(TEXT_KEY) ?? EXAMPLE;
// The originals of recent texts, which undo and redo restore.
const history = new Map();

function saveDraft({ isShared = true } = {}) {
  previousText = textarea.value;
  history.delete(previousText);
  history.set(previousText, originals);
  if (history.size > MAX_HISTORY_LENGTH) history.delete(history.keys().next().value);
  saveItem(TEXT_KEY, previousText, { isShared });
  saveItem(ORIGINALS_KEY, JSON.stringify(originals), { isShared });
}

// Returns `ranges` after start..end is replaced by `length` units. An edit between a blank's
// brackets, such as a new option, keeps its original. Any other overlap removes it.
function shiftRanges(ranges, start, end, length) {
  const shift = length - (end - start);
  return ranges.flatMap((range) => {
    if (range.end <= start) return range;
    if (range.start >= end) return { ...range, start: range.start + shift, end: range.end + shift };
    return range.start < start && end < range.end ? { ...range, end: range.end + shift } : [];
  });
}

// Returns the [start, end, length] of the edit that turned `oldText` into `newText`. An edit ends
// at `caret`, which distinguishes between identical neighbouring blanks.
function findEdit(oldText, newText, caret) {
  const commonLength = Math.min(oldText.length, newText.length);
  const maxSuffixLength = Math.min(commonLength, newText.length - caret);
  let suffixLength = 0;
  while (suffixLength < maxSuffixLength && oldText.at(-1 - suffixLength) === newText.at(-1 - suffixLength)) {
    suffixLength++;
  }
  let start = 0;
  while (start < commonLength - suffixLength && oldText[start] === newText[start]) start++;
  return [start, oldText.length - suffixLength, newText.length - suffixLength - start];
}

function trackEdit({ inputType }) {
  const { value, selectionEnd } = textarea;
  const restoredOriginals = inputType?.startsWith("history") ? history.get(value) : undefined;
  originals = restoredOriginals ?? shiftRanges(originals, ...findEdit(previousText, value, selectionEnd));
  saveDraft();
}

// execCommand records the edit in the browser's undo history; setRangeText and value= do not.
function replaceRange(start, end, text, newOriginals = []) {
  const shiftedOriginals = shiftRanges(originals, start, end, text.length);
  textarea.focus();
  textarea.setSelectionRange(start, end);
  document.execCommand("insertText", false, text);
  originals = [...shiftedOriginals, ...newOriginals].sort((left, right) => left.start - right.start);
  saveDraft();
}

// Returns the draft from start to end, with each blank in it replaced by its original, if any.
function restoreOriginals(start, end) {
  return originals
    .filter((range) => start <= range.start && range.end <= end)
    .reduceRight(
      (text, range) => text.slice(0, range.start - start) + range.text + text.slice(range.end - start),
      textarea.value.slice(start, end),
    );
}

// Whitespace at the edges of the selection is preserved, because a double click can select it.
export function insertBlank(type) {
  const { value, selectionStart, selectionEnd } = textarea;
  const selection = value.slice(selectionStart, selectionEnd);
  const start = selectionEnd - selection.trimStart().length;
  const end = start + selection.trim().length;
  // Backslashes directly before a blank are doubled, unless the selection was already a blank.
  const backslashes = /^(\[|___)/.test(selection) ? "" : /(?<!\\)\\*$/.exec(value.slice(0, start))[0];
  const marker = `${backslashes}[${type}]`;
  const text = restoreOriginals(start, end);
  const original = { start: start + backslashes.length, end: start + marker.length, text };
  replaceRange(start, end, marker, text ? [original] : []);
}

// Returns the draft as the server expects it, with offsets in code points.
export function getDraft() {
  const source = textarea.value;
  return {
    source,
    originals: originals.map(({ start, text }) => ({ start: [...source.slice(0, start)].length, text })),
  };
}

// Replaces the longest of `targets` that the draft contains. Returns false, and leaves the draft
// unchanged, unless that text occurs exactly once.
export function replaceUniqueText(targets, text) {
  const draft = textarea.value;
  const [target] = targets
    .filter((candidate) => draft.includes(candidate))
    .sort((left, right) => right.length - left.length);
  const start = draft.indexOf(target);
  if (target === undefined || start !== draft.lastIndexOf(target)) return false;
  replaceRange(start, start + target.length, text);
  return true;
}

textarea.value = previousText;
textarea.addEventListener("input", trackEdit);
saveDraft({ isShared: false });
