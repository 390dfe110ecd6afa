// Keeps what the user typed: across reloads, and when an example, a candidate or a removal replaces it.
// It lives in this tab's sessionStorage. The API key has its own form, and is never part of a draft.

import { getById, createElement } from "./dom.js";

const STORAGE_KEY = `skerry-playground ${location.pathname}`;
const EXCERPT_LENGTH = 24;

let replaced = []; // Earlier states of the form, oldest first.
let isStored = true;
let onRestore;

// Returns the form's stored state, if any. `restore` gets a replaced state when the user asks for it.
export function loadDraft(restore) {
  onRestore = restore;
  try {
    const stored = JSON.parse(sessionStorage.getItem(STORAGE_KEY));
    replaced = stored?.replaced ?? [];
    renderReplaced();
    return stored?.current;
  } catch {
    return undefined; // The browser blocks storage.
  }
}

export function storeDraft(current) {
  try {
    sessionStorage.setItem(STORAGE_KEY, JSON.stringify({ current, replaced }));
    isStored = true;
  } catch {
    isStored = !current.isEdited && !replaced.length; // Storage is blocked or full.
  }
}

// Lists `state` as a draft that the user can restore.
export function pushDraft(state) {
  if (!getSummary(state)) return;
  replaced = [...replaced.filter((other) => JSON.stringify(other) !== JSON.stringify(state)), state];
  renderReplaced();
}

export function restoreDraft(state = replaced.at(-1)) {
  replaced = replaced.filter((other) => other !== state);
  onRestore(state);
  renderReplaced();
}

// Returns the text that identifies a state: that of its visible prompt, or else any other.
function getSummary({ values: { mode, text, text_pair, target, contrast }, messages }) {
  const message = messages.findLast(({ content }) => content)?.content;
  return (mode === "chat" && message) || text || text_pair || message || target || contrast;
}

function renderReplaced() {
  const buttons = replaced.toReversed().map((state) => {
    const characters = [...getSummary(state).slice(0, 2 * EXCERPT_LENGTH + 1)];
    const excerpt = characters.slice(0, EXCERPT_LENGTH).join("") + (characters.length > EXCERPT_LENGTH ? "…" : "");
    const button = createElement("button", { type: "button", className: "link" }, "“", createElement("bdi", {}, excerpt), "”");
    button.addEventListener("click", () => restoreDraft(state));
    return button;
  });
  getById("drafts").hidden = !buttons.length;
  getById("drafts").replaceChildren("Restore your text:", ...buttons);
}

addEventListener("beforeunload", (event) => {
  if (!isStored) event.preventDefault(); // The browser asks before it discards the page.
});
