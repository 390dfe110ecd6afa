// Converts between the form and a request.

import { getById, createElement } from "./dom.js";
import { loadDraft, pushDraft, restoreDraft, storeDraft } from "./drafts.js";

export const form = getById("request");
const fields = form.elements;
const DEPTHS = { pairs: {}, quick: { quick: true }, levels: { levels: true, all_pairs: true } };
const QUESTION_FIELDS = ["target", "contrast", "max_new_tokens"];
const VALUE_FIELDS = ["mode", "text", "text_pair", ...QUESTION_FIELDS, "depth", "granularity", "masking"];

let model; // The response of /v1/info.
let picked = {}; // For target and contrast, the candidate that was chosen from the list, until its field is edited.
let exampleFields = []; // The question's fields whose values came from an example. They apply only to its prompt.
let isEdited = false; // Whether the form contains anything that the user typed.
let canUndo = false; // Whether the last change replaced typed text, which the browser's own undo cannot restore.

// Adapts the form to a model, keeping what the user typed. With nothing typed, it shows `example`.
export function configureForm(info, example) {
  const state = model ? getState() : loadDraft(replaceState);
  model = info;
  const isClassifier = info.task === "classify";
  const hasScoreHead = info.head === "score";
  for (const element of form.querySelectorAll("[data-task]")) element.hidden = element.dataset.task !== info.task;
  for (const element of form.querySelectorAll("[data-scores]")) element.hidden = !hasScoreHead;
  getById("text-tab").textContent = isClassifier ? "Text" : "Prompt";
  getById("modes").hidden = isClassifier && !info.has_chat_template;
  getById("labels").replaceChildren(...info.labels.map((value) => createElement("option", { value })));
  fields.text.ariaLabel = hasScoreHead ? "Query" : getById("text-tab").textContent;
  fields.text.placeholder = hasScoreHead ? "Type a search query" : isClassifier ? "Type a text to classify" : "Type the start of a sentence";
  fields.text_pair.ariaLabel = hasScoreHead ? "Passage" : "Second text";
  fields.text_pair.placeholder = hasScoreHead ? "Type a passage to score" : "A second text, if the model compares two (optional)";
  for (const name of ["target", "contrast"]) fields[name].parentElement.hidden = isClassifier && info.labels.length < 2;
  getById("no-chat").hidden = info.has_chat_template;
  getById("messages").hidden = getById("add-message").hidden = !info.has_chat_template;

  setMessages([{ role: "user", content: "" }]);
  if (state) setState(state);
  if (!state || (!isEdited && state.model !== info.model)) fillForm(example);
}

// Shows an example in place of the prompt and the question.
export function fillForm({ text = "", text_pair = "", messages, ...question }) {
  if (isEdited) backUpState();
  fields.mode.value = messages ? "chat" : "text";
  if (messages) setMessages(messages);
  else [fields.text.value, fields.text_pair.value] = [text, text_pair];
  for (const name of QUESTION_FIELDS) fields[name].value = question[name] ?? "";
  [picked, exampleFields, isEdited, fields.target_message.checked] = [{}, Object.keys(question), false, false];
  updateForm();
}

// Returns the options that Explain and Predict share.
export function readPrompt() {
  if (fields.mode.value === "chat") return { messages: readMessages() };
  return { text: fields.text.value, ...(isSet("text_pair") && { text_pair: fields.text_pair.value }) };
}

// Returns the request, without the options that have their defaults.
export function readRequest() {
  const request = { ...readPrompt(), ...readChoice("target"), ...readChoice("contrast"), ...DEPTHS[fields.depth.value] };
  if (hasTargetMessage()) request.target_message = -1;
  if (usesAnswerLength() && fields.max_new_tokens.value) request.max_new_tokens = fields.max_new_tokens.valueAsNumber;
  if (fields.granularity.value) request.granularity = fields.granularity.value;
  if (fields.masking.value) request.delete = true;
  return request;
}

// Returns a failure if the form is invalid. The browser's own validation shows nothing for a field in a closed drawer.
export function validateForm() {
  if (!usesAnswerLength() || fields.max_new_tokens.validity.valid) return null;
  return { field: "max_new_tokens", message: "must be a whole number of tokens, 1 or more" };
}

// Returns the form's name for an API option or one of its own fields, if it has one.
export function getLabel(name) {
  const labels = {
    text: model?.head === "score" ? "the query" : "the text",
    text_pair: model?.head === "score" ? "the passage" : "the second text",
    messages: "the chat",
    target: '"Why"',
    contrast: '"rather than"',
    target_message: '"explain the last message"',
    frozen: '"never hide"',
    depth: '"Find"',
    granularity: '"Split into"',
    delete: '"Hide a word by"',
    max_new_tokens: '"Answer of up to"',
  };
  return labels[name?.replace("_token_ids", "")];
}

// Puts a candidate into the target's or the contrast's field. With null, empties that field.
export function pickCandidate(name, candidate) {
  if (hasChoice(name) && !picked[name] && !exampleFields.includes(name)) backUpState();
  picked[name] = candidate;
  fields[name].value = candidate ? escapeToken(candidate.text) : "";
  updateForm();
}

export const hasChoice = (name) => fields[name].value !== "";

export function isChosen(name, candidate) {
  if (picked[name]) return picked[name].token_ids[0] === candidate.token_ids[0];
  return hasChoice(name) && fields[name].value === candidate.text;
}

// Returns a candidate's text with its white space and control characters made visible.
export function escapeToken(text) {
  text = text.replace(/<token \d+>$/, "") || text;
  if (/^ +$/.test(text)) return "␣".repeat(text.length);
  return text.replace(/\p{Cc}/gu, (character) => JSON.stringify(character).slice(1, -1));
}

// A label or a plain word tokenizes back to itself, so it is sent as text. Any other token is sent by its ID.
function readChoice(name) {
  if (!isSet(name)) return {};
  const candidate = picked[name];
  if (!candidate) return { [name]: fields[name].value };
  const canRoundTrip = model.task === "classify" || /^ \w+$/.test(candidate.text);
  return canRoundTrip ? { [name]: candidate.text } : { [`${name}_token_ids`]: candidate.token_ids };
}

// A field that the model or the mode hides keeps its value, but is not sent.
const isSet = (name) => fields[name].value !== "" && !fields[name].disabled && !fields[name].closest("[hidden]:not(form)");
const hasTargetMessage = () => fields.target_message.checked && !getById("target-message").hidden;
const usesAnswerLength = () => model.task === "generate" && !isSet("target") && !hasTargetMessage();
const readMessages = () => [...getById("messages").children].map(readMessage);

function getState() {
  const values = Object.fromEntries(VALUE_FIELDS.map((name) => [name, fields[name].value]));
  const hasTarget = fields.target_message.checked;
  return structuredClone({ model: model.model, values, messages: readMessages(), hasTarget, picked, exampleFields, isEdited });
}

function setState(state) {
  for (const name of VALUE_FIELDS) fields[name].value = state.values[name];
  setMessages(state.messages);
  fields.target_message.checked = state.hasTarget;
  ({ picked, exampleFields, isEdited } = state);
  if (state.model !== model.model) {
    for (const name of Object.keys(picked)) if (picked[name]) fields[name].value = ""; // Token ids are the other model's.
    picked = {};
  }
  if (getById("modes").hidden) fields.mode.value = "text";
  updateForm();
}

function backUpState() {
  pushDraft(getState());
  canUndo = true;
}

function replaceState(state) {
  if (isEdited && !canUndo) pushDraft(getState()); // If it can be undone, the last draft already has its text.
  canUndo = false;
  setState(state);
  form.dispatchEvent(new Event("restore"));
}

// Empties an example's question and picked next words. Typed text stays, and so does a label, which suits any text.
function clearPromptSpecificFields() {
  const pickedWords = model.task === "generate" ? Object.keys(picked).filter((name) => picked[name]) : [];
  for (const name of [...exampleFields.splice(0), ...pickedWords]) [fields[name].value, picked[name]] = ["", null];
}

function readMessage(row) {
  const [role, content, frozen] = row.querySelectorAll("select, textarea, input");
  return { role: role.value, content: content.value, ...(frozen.checked && { frozen: true }) };
}

function setMessages(messages) {
  getById("messages").replaceChildren();
  messages.forEach(addMessage);
}

function addMessage(message) {
  const row = getById("message").content.firstElementChild.cloneNode(true);
  const [role, content, frozen, remove] = row.querySelectorAll("select, textarea, input, button");
  [role.value, content.value, frozen.checked] = [message.role, message.content, message.frozen];
  remove.addEventListener("click", () => {
    const hasTypedText = isEdited && content.value !== "";
    if (hasTypedText) backUpState();
    row.remove();
    dispatchInput();
    canUndo = hasTypedText;
    getById("add-message").focus();
  });
  getById("messages").append(row);
  return content;
}

// Shows the fields that apply, and stores the form's state.
function updateForm() {
  const mode = fields.mode.value;
  for (const element of form.querySelectorAll("[data-mode]")) element.hidden = element.dataset.mode !== mode;
  const endsWithAnswer = mode === "chat" && readMessages().slice(1).at(-1)?.role === "assistant";
  getById("target-message").hidden = !(endsWithAnswer && model.task === "generate" && model.has_chat_template);
  fields.target.disabled = hasTargetMessage();
  const length = fields.max_new_tokens.valueAsNumber;
  const answer = length > 1 ? `next ${length} tokens` : mode === "chat" && length !== 1 ? "answer" : "next word";
  const target = hasTargetMessage() ? "the last message" : `the model's own ${answer}`;
  fields.target.placeholder = model.task === "classify" ? "the likeliest label" : target;
  fields.max_new_tokens.placeholder = mode === "chat" ? 32 : 1;
  getById("explain").disabled = mode === "chat" && !model.has_chat_template;
  storeDraft(getState());
}

const dispatchInput = () => getById("messages").dispatchEvent(new Event("input", { bubbles: true }));

getById("add-message").addEventListener("click", () => {
  const last = getById("messages").lastElementChild?.querySelector("select").value;
  addMessage({ role: last === "user" ? "assistant" : "user", content: "" }).focus();
  dispatchInput();
});

form.addEventListener("input", ({ target }) => {
  if (target.name in picked) picked[target.name] = null;
  exampleFields = exampleFields.filter((name) => name !== target.name);
  if (target.name === "mode" || target.closest("[data-mode]")) {
    clearPromptSpecificFields();
  }
  if (target.matches("textarea, input:not([type=radio], [type=checkbox])")) [isEdited, canUndo] = [true, false];
  updateForm();
});

addEventListener("keydown", (event) => {
  if (canUndo && !form.hidden && event.key.toLowerCase() === "z" && (event.ctrlKey || event.metaKey) && !event.shiftKey) {
    event.preventDefault();
    restoreDraft();
  }
});
