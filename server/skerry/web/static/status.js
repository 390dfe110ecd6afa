// The status line of a call: its steps, its progress, and its errors.

import { getById } from "./dom.js";
import { describeFailure } from "./errors.js";

const steps = [...getById("steps").children];

export function showStart({ quick }, { head }) {
  steps[0].textContent = head === "score" ? "Score" : head ? "Label" : "Answer";
  steps[2].hidden = Boolean(quick);
  markStepsDone(0);
  getById("progress").removeAttribute("value");
  getById("steps").hidden = getById("progress").hidden = getById("cancel").disabled = false;
  getById("welcome").hidden = getById("error").hidden = true;
  getById("status").textContent = "";
}

export function markStepsDone(count) {
  steps.forEach((step, index) => step.classList.toggle("done", index < count));
}

export function showProgress({ done, total }) {
  getById("progress").value = done / total;
}

export function showEnd(message) {
  getById("progress").hidden = getById("cancel").disabled = true;
  getById("status").textContent = message;
}

// Clears the status of the last call.
export function clearStatus() {
  showEnd("");
  getById("steps").hidden = getById("error").hidden = true;
}

export function showError(failure) {
  getById("error").textContent = describeFailure(failure);
  getById("error").hidden = false;
  getById("steps").hidden = getById("welcome").hidden = true;
  getById("error").scrollIntoView({ block: "nearest" });
}
