// The page's entry point: the blanks' buttons, Fill, Copy and "Use this text".

import { callServer, getSearchSettings, showError, showMessage } from "./api.js";
import { getDraft, insertBlank, replaceUniqueText, textarea } from "./draft.js";
import { getResultText, result, saveResult, setResult } from "./result.js";

const fillForm = document.querySelector("#fill-form");
const fillButton = document.querySelector("#fill");

async function loadBlankButtons() {
  const types = await callServer("blank-types");
  const buttons = types.map((type) =>
    Object.assign(document.createElement("button"), { textContent: type, onclick: () => insertBlank(type) }),
  );
  const row = document.querySelector("#blank-buttons");
  if (row.textContent !== types.join("")) row.replaceChildren(...buttons);
}

async function fillBlanks(event) {
  event.preventDefault();
  // The disabled property would remove the keyboard focus from the button.
  if (fillButton.ariaDisabled === "true") return;
  fillButton.ariaDisabled = "true";
  showMessage("fill", "Filling…");
  const draft = getDraft();
  try {
    await loadBlankButtons(); // the server may have restarted with another model
    setResult(draft.source, await callServer("fill", { ...draft, ...getSearchSettings() }));
    showMessage("fill");
    if (document.activeElement !== textarea) document.querySelector("#result").scrollIntoView({ block: "nearest" });
  } catch (error) {
    showError("fill", error.message + (result ? " The result below is from an earlier Fill." : ""));
  }
  fillButton.ariaDisabled = "false";
}

async function copyResult() {
  try {
    await navigator.clipboard.writeText(getResultText());
    showMessage("result", "Copied.");
  } catch {
    showError("result", "The browser denied access to the clipboard. Select the text, and copy it.");
  }
}

// Replaces the submitted text, or a version of the result that was accepted earlier.
async function acceptResult() {
  const { source, acceptedTexts } = result;
  try {
    const text = await callServer("escape", { text: getResultText() });
    if (!replaceUniqueText([source, ...acceptedTexts], text)) {
      throw new Error("Your text has changed since Fill, so it was not replaced. Press Fill again, or Copy.");
    }
    if (!acceptedTexts.includes(text)) acceptedTexts.push(text);
    saveResult();
    showMessage("result");
  } catch (error) {
    showError("result", error.message);
  }
}

fillForm.addEventListener("submit", fillBlanks);
textarea.addEventListener("keydown", (event) => {
  if (event.key === "Enter" && (event.ctrlKey || event.metaKey)) fillForm.requestSubmit();
});
document.querySelector("#copy").addEventListener("click", copyResult);
document.querySelector("#accept").addEventListener("click", acceptResult);
loadBlankButtons().catch((error) => showError("fill", error.message));
