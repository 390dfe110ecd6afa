// The model's likeliest next words, or its labels. Each can become the target or the contrast.

import { fetchJson } from "./api.js";
import { getById, createElement } from "./dom.js";
import { hasChoice, isChosen, pickCandidate, escapeToken } from "./form.js";

const MAX_CANDIDATES = 8;
const REQUESTED_COUNT = 5 * MAX_CANDIDATES; // Enough to fill the list without the tokens that are part of a character.
const PARTIAL_CHARACTER = /\uFFFD.*<token \d+>$/s;
const container = getById("candidates");

let listedPromptJson = null; // The prompt, as JSON.
let buttons = []; // [candidate, field, button]

// Lists the candidates for `prompt`, unless they are already listed. `onPick` runs when the user selects one.
export async function showCandidates(prompt, signal, onPick) {
  if (listedPromptJson === JSON.stringify(prompt)) return;
  const { candidates: ranked, head } = await fetchJson("v1/predict", { ...prompt, max_candidates: REQUESTED_COUNT }, signal);
  const candidates = ranked.filter(({ text }) => head || !PARTIAL_CHARACTER.test(text)).slice(0, MAX_CANDIDATES);
  const omittedCount = (candidates.length < MAX_CANDIDATES ? ranked.length : ranked.indexOf(candidates.at(-1)) + 1) - candidates.length;
  listedPromptJson = JSON.stringify(prompt);
  buttons = [];
  const items = candidates.map((candidate) => {
    const name = escapeToken(candidate.text).trim();
    const number = head === "score" ? candidate.logit.toFixed(2) : formatPercentage(candidate.probability);
    const targetButton = createElement("button", { title: `Why "${name}"?` }, createElement("bdi", {}, name), createElement("small", {}, number));
    const contrastButton = createElement("button", { title: `Why not "${name}"?`, ariaLabel: `Why not "${name}"?` }, "vs");
    if (head !== "score") targetButton.style.setProperty("--probability", `${100 * candidate.probability}%`);
    for (const [field, button] of [["target", targetButton], ["contrast", contrastButton]]) {
      buttons.push([candidate, field, button]);
      button.addEventListener("click", () => {
        toggleCandidate(field, candidate, candidates);
        onPick();
      });
    }
    return createElement("li", {}, targetButton, contrastButton);
  });
  const title = head ? "The labels" : prompt.messages ? "The answer's likeliest first words" : "The likeliest next words";
  getById("candidates-title").textContent = `${title}. Click one to explain it, or its "vs" to ask why not that one.`;
  container.querySelector("ul").replaceChildren(...items);
  const omitted = omittedCount === 1 ? "1 likely token is left out, because it is" : `${omittedCount} likely tokens are left out, because each is`;
  getById("candidates-note").textContent = omittedCount ? `${omitted} only part of a character.` : "";
  container.hidden = ranked.length < 2;
  updateButtons();
}

export function updateButtons() {
  for (const [candidate, field, button] of buttons) button.ariaPressed = isChosen(field, candidate);
}

// Hides the candidates if they belong to another prompt.
export function hideStaleCandidates(prompt) {
  if (listedPromptJson !== JSON.stringify(prompt)) hideCandidates();
}

export function hideCandidates() {
  [listedPromptJson, buttons, container.hidden] = [null, [], true];
}

// Selects or deselects a candidate. A contrast needs a different target of the same token count.
function toggleCandidate(field, candidate, candidates) {
  if (isChosen(field, candidate)) return pickCandidate(field, null);
  const otherField = field === "target" ? "contrast" : "target";
  if (isChosen(otherField, candidate)) pickCandidate(otherField, null);
  pickCandidate(field, candidate);
  if (!hasChoice("target")) pickCandidate("target", candidates.find((other) => other !== candidate));
}

function formatPercentage(probability) {
  if (probability < 0.001) return "<0.1%";
  if (probability > 0.999) return ">99.9%";
  return `${(100 * probability).toFixed(probability < 0.1 || probability > 0.99 ? 1 : 0)}%`;
}
