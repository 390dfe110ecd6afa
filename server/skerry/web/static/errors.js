// Rewrites the server's errors, which name API options, with the labels and choices of the form.

import { form, getLabel } from "./form.js";

const OPTION_NAME = /\b[a-z]+(?:_[a-z]+)+\b/g;

// Returns a failure as a sentence.
export function describeFailure(failure) {
  const text = getLabel(failure.field) || failure.reason === "WORK_LIMIT" ? translateMessage(failure) : failure.message;
  return text[0].toUpperCase() + text.slice(1) + (text.endsWith(".") ? "" : ".");
}

function translateMessage({ message, field, reason, amount, limit }) {
  if (reason === "WORK_LIMIT" && field !== "max_new_tokens") {
    const work = `${amount.toLocaleString("en")} positions, and the server allows ${limit.toLocaleString("en")}`;
    const choices = listChoices(message);
    return `This needs ${work}. Shorten the text${choices.length ? `, or under Options set ${choices.join(", or ")}` : ""}`;
  }
  if (field === "frozen") return `Every message with text has ${getLabel("frozen")} ticked. Untick it on at least one`;

  let [problem, ...advice] = message.replace(`${field}: `, "").split("; ");
  if (field === "messages" && message.includes("target_message")) {
    advice = [`to explain that message, tick ${getLabel("target_message")}`];
  } else if (field.startsWith("contrast") && message.includes("max_new_tokens")) {
    advice = [`fill in ${getLabel("target")}, or under Options set ${getLabel("max_new_tokens")}`];
  }
  const text = [problem, ...advice].join("; ").replace(OPTION_NAME, (name) => getLabel(name) ?? name);
  const labelled = text.replace("give a target", `fill in ${getLabel("target")}`).replace("as the target", `as ${getLabel("target")}`);
  return `${getLabel(field)}${/^(is|must|holds) /.test(text) ? "" : ":"} ${labelled}`;
}

// Returns the changes in a work limit's advice ("try one of: a=1, b=2 and c=3") that the form can make.
function listChoices(message) {
  const changes = message.split("try one of: ")[1]?.split(", ") ?? [];
  return changes.flatMap((change) => {
    const { quick, levels, all_pairs: _, granularity, ...unsupported } = Object.fromEntries(
      change.split(" and ").map((term) => term.replaceAll("'", "").split("=")),
    );
    const choices = [];
    if (quick || levels) choices.push(describeChoice("depth", quick ? "quick" : "pairs"));
    if (granularity) choices.push(describeChoice("granularity", granularity === "auto" ? "" : granularity));
    return Object.keys(unsupported).length || !choices.length || choices.includes(undefined) ? [] : choices.join(" and ");
  });
}

function describeChoice(name, value) {
  const option = [...form.elements[name].options].find((other) => other.value === value);
  return option && `${getLabel(name)} to "${option.text}"`;
}
