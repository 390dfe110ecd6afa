// Connects to the server, and sends the form's request.

import { fetchJson, getServerState, hasKey, setKey, fetchEvents } from "./api.js";
import * as candidates from "./candidates.js";
import { showCode } from "./code.js";
import { getById, createElement } from "./dom.js";
import { getExamples } from "./examples.js";
import { configureForm, fillForm, form, readPrompt, readRequest, validateForm } from "./form.js";
import * as status from "./status.js";

const CACHE_SCOPE = crypto.getRandomValues(new Uint32Array(4)).join("-"); // Lets calls with another target reuse the cache.
const MAX_SINGLE_CALL_CHARS = 80;
const SCROLL_PADDING_PX = 60; // For the candidates, and the links between words.
const POLL_INTERVAL_MS = 1000;
const picture = getById("picture");

let info = null;
let serverState; // When `info` was last requested.
let abortController = null; // The AbortController of the latest call.

// Requests the model's info whenever the server has restarted, or has finished loading.
async function watchServer() {
  if (!document.hidden || !info) {
    const state = await getServerState();
    if (state !== serverState && (state || !info)) {
      serverState = state;
      await fetchInfo();
    }
  }
  setTimeout(watchServer, POLL_INTERVAL_MS);
}

async function fetchInfo() {
  try {
    const latest = await fetchJson("v1/info");
    if (form.hidden) getById("error").hidden = true;
    getById("waiting").hidden = getById("key-form").hidden = true;
    form.hidden = false;
    if (JSON.stringify(latest) !== JSON.stringify(info)) showModel(latest);
  } catch (failure) {
    getById("waiting").hidden = failure.code !== "UNAVAILABLE" || info !== null;
    if (failure.code !== "UNAUTHENTICATED") serverState = undefined; // Retries at the next poll.
    if (failure.code === "UNAUTHENTICATED" || (failure.code !== "UNAVAILABLE" && !info)) reportFailure(failure);
  }
}

function showModel(latest) {
  info = latest;
  getById("model").textContent = `${info.model} · ${info.device.toUpperCase()} · ${info.precision}`;
  const examples = Object.entries(getExamples(info));
  getById("examples").replaceChildren();
  for (const [name, example] of examples) {
    const button = getById("examples").appendChild(createElement("button", { type: "button", className: "link" }, name));
    button.addEventListener("click", () => {
      fillForm(example);
      runExplain();
    });
  }
  configureForm(info, examples[0][1]);
  clearResult();
}

function clearResult() {
  abortController?.abort();
  status.clearStatus();
  candidates.hideCandidates();
  Skerry.draw(picture, "");
  getById("welcome").hidden = false;
  syncWithForm();
}

async function runExplain() {
  abortController?.abort();
  const { signal } = (abortController = new AbortController());
  syncWithForm();
  const validationFailure = validateForm();
  if (validationFailure) {
    status.clearStatus();
    picture.classList.add("stale");
    return reportFailure(validationFailure);
  }
  const [prompt, request, startTime] = [readPrompt(), readRequest(), performance.now()];
  status.showStart(request, info);
  picture.classList.add("stale");
  try {
    let isFirst = true;
    for await (const { html, has_sources: hasSources } of streamPictures(request, signal)) {
      if (isFirst) {
        replacePicture(html);
        if (request.target_message) candidates.hideCandidates();
        else candidates.showCandidates(prompt, signal, runExplain).catch(() => {}); // The explanation does not depend on them.
      } else {
        Skerry.draw(picture, html);
      }
      isFirst = false;
      status.markStepsDone(hasSources ? 2 : 1);
    }
    status.markStepsDone(3);
    status.showEnd(`in ${((performance.now() - startTime) / 1000).toFixed(1)} s`);
  } catch (failure) {
    if (signal.aborted) return;
    status.showEnd("");
    reportFailure(failure);
  }
}

// Yields increasingly complete results. A call that explains every word has no sources until it ends, which may take
// many seconds. So unless the prompt is short, a quick call goes first.
async function* streamPictures(request, signal) {
  const isShort = !request.messages && (request.text + (request.text_pair ?? "")).length <= MAX_SINGLE_CALL_CHARS;
  if (request.quick || isShort) {
    yield* streamEvents(request, ["partial", "result"], signal);
  } else {
    yield* streamEvents({ ...request, quick: true, levels: false, all_pairs: false }, ["partial"], signal);
    yield* streamEvents(request, ["result"], signal);
  }
}

// Makes one call, shows its progress, and yields the data of the events in `eventNames`.
async function* streamEvents(request, eventNames, signal) {
  for await (const [event, data] of fetchEvents("playground/explain", { ...request, cache_scope: CACHE_SCOPE }, signal)) {
    if (event === "progress") status.showProgress(data);
    else if (eventNames.includes(event)) yield data;
  }
}

// Draws a new call's first picture, and scrolls it into view, but never past the Cancel button.
function replacePicture(html) {
  Skerry.draw(picture, ""); // Clears the selection of the previous answer.
  Skerry.draw(picture, html);
  picture.classList.remove("stale");
  const overflow = picture.getBoundingClientRect().bottom + SCROLL_PADDING_PX - innerHeight;
  scrollBy(0, Math.max(0, Math.min(overflow, getById("question").getBoundingClientRect().top - 8)));
}

function cancelCall() {
  abortController.abort();
  status.showEnd("Cancelled.");
}

function reportFailure(failure) {
  const needsKey = failure.code === "UNAUTHENTICATED";
  if (needsKey) {
    [form.hidden, getById("key-form").hidden] = [true, false];
    getById("key-form").elements.key.select();
  }
  if (failure.reason === "WORK_LIMIT" || failure.field === "max_new_tokens") setDrawerOpen(getById("options"), true);
  if (!needsKey || hasKey()) status.showError(failure);
}

function setDrawerOpen(drawer, isOpen) {
  drawer.hidden = !isOpen;
  form.querySelector(`[aria-controls=${drawer.id}]`).ariaExpanded = isOpen;
}

function syncWithForm() {
  candidates.hideStaleCandidates(readPrompt());
  candidates.updateButtons();
  showCode(readRequest());
}

form.addEventListener("input", syncWithForm);
form.addEventListener("restore", clearResult);
form.addEventListener("submit", (event) => {
  event.preventDefault();
  runExplain();
});
form.addEventListener("keydown", (event) => {
  if (event.key === "Enter" && (event.ctrlKey || event.metaKey)) getById("explain").click();
});
getById("cancel").addEventListener("click", cancelCall);

getById("key-form").addEventListener("submit", (event) => {
  event.preventDefault();
  const key = event.target.elements.key.value.trim();
  if (!/^[!-~]+$/.test(key)) return status.showError({ message: "A key is one word of plain ASCII characters." });
  setKey(key);
  fetchInfo();
});

for (const button of form.querySelectorAll("[aria-controls]")) {
  button.addEventListener("click", () => {
    const drawer = getById(button.getAttribute("aria-controls"));
    setDrawerOpen(drawer, drawer.hidden);
  });
}

watchServer();
