// Requests to the server, and the messages that report their progress and errors.

const CONNECTION_ERROR =
  "The server is not responding. Your text is unchanged. " +
  "Run “ilm serve” again if it has stopped, then retry. There is no need to reload.";

// Sends a GET request if `body` is undefined. The message of a thrown error is for the user.
export async function callServer(route, body) {
  const options = body && {
    method: "POST",
    headers: { "Content-Type": "application/json" },
    body: JSON.stringify(body),
  };
  const response = await fetch(`api/${route}`, options).catch(() => {
    throw new Error(CONNECTION_ERROR);
  });
  for (const message of document.querySelectorAll(".message.error")) {
    if (message.textContent.startsWith(CONNECTION_ERROR)) message.textContent = "";
  }
  if (response.ok) return response.json();
  if (response.status === 413) throw new Error("The text is too long; shorten it, or use ilm infill.");
  if (response.status === 422) throw new Error(`Cannot fill: ${(await response.json()).error}.`);
  throw new Error(
    `The server failed with status ${response.status}. Your text is unchanged. ` +
      "See the terminal that runs “ilm serve”, then retry.",
  );
}

export function getSearchSettings() {
  return {
    num: document.querySelector("#num").valueAsNumber,
    temperature: document.querySelector("#temperature").valueAsNumber,
  };
}

// `area` is the prefix of a message element's id. An empty `text` clears the message.
export function showMessage(area, text = "", { isError = false } = {}) {
  const element = document.querySelector(`#${area}-message`);
  element.textContent = text;
  element.classList.toggle("error", isError);
}

export function showError(area, text) {
  showMessage(area, text, { isError: true });
}
