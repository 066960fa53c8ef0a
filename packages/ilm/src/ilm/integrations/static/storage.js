// sessionStorage restores each tab's own state after a reload. localStorage gives a new tab the
// most recently edited draft.

import { showError } from "./api.js";

export function loadItem(key) {
  try {
    return sessionStorage.getItem(key) ?? localStorage.getItem(key);
  } catch {
    return null; // storage is disabled, which saveItem reports
  }
}

export function saveItem(key, value, { isShared = false } = {}) {
  try {
    sessionStorage.setItem(key, value);
    if (isShared) localStorage.setItem(key, value);
  } catch {
    showError("storage", "The browser's storage is full or disabled, so a reload can lose your text.");
  }
}
