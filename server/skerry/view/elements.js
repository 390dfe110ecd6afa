// DOM and formatting helpers. User text enters the page only as text nodes.
// page.py concatenates these scripts, after the constants that they share with Python (`_SCRIPT_CONSTANTS`).

function createElement(tag, className, ...children) {
  const node = document.createElement(tag);
  if (className) node.className = className;
  node.append(...children);
  return node;
}

// Formats an effect like `format_number` in text.py, with the estimate prefix unless it is exact.
function formatEffect({ effect, exact }, absMax) {
  const size = Math.abs(effect);
  const { huge, small, tiny, tiny_scale: tinyScale } = NUMBER_THRESHOLDS;
  const needsExponent = size >= huge || (absMax < tinyScale && size > 0 && size < tiny);
  const digits = needsExponent ? size.toExponential(0) : size.toFixed(size >= small || size === 0 ? 2 : 3);
  return `${exact ? "" : ESTIMATE_PREFIX}${effect < 0 && Number(digits) ? "-" : "+"}${digits}`;
}

// Returns the nodes of the words' names, joined by plus signs. A suffix distinguishes equal words.
function renderNames(data, words) {
  return words.flatMap((wordIndex, index) => {
    const { name, suffix } = data.words[wordIndex];
    return [
      index ? " + " : "",
      createElement("span", "name", createElement("bdi", "", name), createElement("small", "", suffix)),
    ];
  });
}

// Colors `target` by a signed `intensity` from -1 to 1.
function setColor(target, intensity) {
  target.style.setProperty("--end-color", intensity > 0 ? "var(--positive)" : "var(--negative)");
  target.style.setProperty("--intensity", `${100 * Math.min(Math.abs(intensity), 1)}%`);
}

// Calls `callback(true)` when `target` gains hover or focus, and `callback(false)` when it loses either.
function onHoverOrFocus(target, callback) {
  for (const event of ["mouseenter", "focus"]) target.addEventListener(event, () => callback(true));
  for (const event of ["mouseleave", "blur"]) target.addEventListener(event, () => callback(false));
}
