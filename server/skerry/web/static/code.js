// The request as code to copy. The key is never in it: the code reads SKERRY_API_KEY.

import { hasKey } from "./api.js";
import { getById, createElement } from "./dom.js";

const EXPLAIN_URL = new URL("v1/explain", location.href).href;
const joinLines = (...lines) => lines.filter(Boolean).join("\n");
const quoteForShell = (text) => `'${text.replaceAll("'", "'\\''")}'`;

// Formats a JSON value on one line. JSON strings and numbers are also valid in Python and JavaScript.
function formatLiteral(value, trueLiteral) {
  if (value === true) return trueLiteral;
  if (Array.isArray(value)) return `[${value.map((item) => formatLiteral(item, trueLiteral)).join(", ")}]`;
  if (typeof value !== "object") return JSON.stringify(value);
  return `{${Object.entries(value).map(([name, item]) => `"${name}": ${formatLiteral(item, trueLiteral)}`).join(", ")}}`;
}

// Formats the request with one option on each line.
function formatRequest(request, indent, trueLiteral) {
  const options = Object.entries(request).map(([name, value]) => `${indent}"${name}": ${formatLiteral(value, trueLiteral)}`);
  return `{\n${options.join(",\n")}\n}`;
}

const CODE_GENERATORS = {
  curl: (request) =>
    joinLines(
      `curl ${quoteForShell(EXPLAIN_URL)} \\`,
      hasKey() && `  -H "Authorization: Bearer $SKERRY_API_KEY" \\`,
      `  -H 'Content-Type: application/json' -d ${quoteForShell(formatRequest(request, "  ", "true"))}`,
    ),
  Python: (request) =>
    joinLines(
      hasKey() && "import os",
      "import requests\n",
      `request = ${formatRequest(request, "    ", "True")}`,
      hasKey() && `headers = {"Authorization": "Bearer " + os.environ["SKERRY_API_KEY"]}`,
      `response = requests.post(${JSON.stringify(EXPLAIN_URL)}, json=request${hasKey() ? ", headers=headers" : ""})`,
      "print(response.json())",
    ),
  JavaScript: (request) =>
    joinLines(
      `const request = ${formatRequest(request, "  ", "true")};`,
      `const response = await fetch(${JSON.stringify(EXPLAIN_URL)}, {`,
      `  method: "POST",`,
      `  headers: { "Content-Type": "application/json"${hasKey() ? ', Authorization: "Bearer " + process.env.SKERRY_API_KEY' : ""} },`,
      "  body: JSON.stringify(request),",
      "});",
      "console.log(await response.json());",
    ),
};

let currentRequest = {};

export function showCode(request = currentRequest) {
  currentRequest = request;
  getById("snippet").textContent = CODE_GENERATORS[getById("languages").querySelector(":checked").value](request);
  getById("copied").textContent = "";
}

for (const [index, value] of Object.keys(CODE_GENERATORS).entries()) {
  const radio = createElement("input", { type: "radio", name: "language", value, checked: index === 0 });
  getById("languages").append(createElement("label", {}, radio, createElement("span", {}, value)));
}
getById("languages").addEventListener("change", () => showCode());

getById("copy").addEventListener("click", async () => {
  try {
    await navigator.clipboard.writeText(getById("snippet").textContent);
    getById("copied").textContent = "Copied.";
  } catch {
    // Beyond loopback, only a page on HTTPS may use the clipboard.
    getSelection().selectAllChildren(getById("snippet"));
    getById("copied").textContent = "Selected: press Ctrl+C or ⌘C.";
  }
});
