// Draws the links between the words of pairs, so that they cross no other word, and the badges on words.
// A link runs in the gap above a line of text. One whose words are two lines apart or more goes through a margin.

const NARROW_MARGIN = 30;
const NARROW_MARGIN_COST = 400; // In pixels of a link's length.
const CORNER_RADIUS = 7;

// Returns the box of a word's first line relative to `origin`, and the height of the gap above it.
function measureWord(word, origin) {
  const rect = [...word.getClientRects()].find((fragment) => fragment.width > 4) ?? word.getBoundingClientRect();
  const style = getComputedStyle(word);
  return {
    x: rect.left + rect.width / 2 - origin.left,
    left: rect.left - origin.left,
    width: rect.width,
    top: rect.top - origin.top,
    bottom: rect.bottom - origin.top,
    gap: parseFloat(style.lineHeight) - rect.height + (parseFloat(style.verticalAlign) || 0),
  };
}

// Returns the margin beside all `lines` between two boxes: the left or the right one, whichever costs less.
function chooseMargin(first, second, lines, origin) {
  const spanned = lines.filter(
    ({ top, bottom }) => bottom - origin.top > first.top && top - origin.top < second.top - 4,
  );
  const left = spanned.reduce((min, line) => Math.min(min, line.left), Infinity) - origin.left;
  const right = spanned.reduce((max, line) => Math.max(max, line.right), 0) - origin.left;
  const margins = [
    { outward: -1, edge: left - 2, clearance: left - 2 },
    { outward: 1, edge: right + 2, clearance: origin.width - right - 2 },
  ];
  const getCost = ({ edge, clearance }) =>
    Math.abs(edge - first.x) + Math.abs(edge - second.x) + (clearance < NARROW_MARGIN ? NARROW_MARGIN_COST : 0);
  return margins.sort((a, b) => getCost(a) - getCost(b))[0];
}

// Sets the `offset` of each run in one gap. A short run is closer to the words than a longer one that it overlaps.
function assignLanes(runs) {
  runs.sort((a, b) => a.high - a.low - (b.high - b.low));
  runs.forEach((run, index) => {
    const innerRuns = runs.slice(0, index).filter((other) => other.low <= run.high && run.low <= other.high);
    run.lane = 1 + Math.max(0, ...innerRuns.map((other) => other.lane));
  });
  const laneCount = Math.max(...runs.map((run) => run.lane));
  const clearance = Math.max(Math.min(...runs.map((run) => run.clearance)) - 4, 2);
  for (const run of runs) run.offset = 2 + Math.min(LANE_WIDTH, clearance / (laneCount + 0.3)) * run.lane;
}

// Returns the corner points of each link, which joins two boxes.
function routeLinks(links, lines, origin) {
  const gaps = new Map();
  function addRun(gap, from, to, clearance) {
    const run = { low: Math.min(from, to), high: Math.max(from, to), clearance };
    gaps.set(gap, [...(gaps.get(gap) ?? []), run]);
    return run;
  }
  const addRunAbove = (box, from, to) => addRun(Math.round(box.top / 4), from, to, box.gap);

  const isNear = ([first, second]) => second.top - first.bottom <= second.gap + 3;
  const margins = links.map((link) => (isNear(link) ? null : chooseMargin(...link, lines, origin)));

  // Each planner registers its runs, and returns a function that computes its corners once all runs have offsets.
  function planWithinGap(first, second) {
    const gap = addRunAbove(second, first.x, second.x);
    const top = second.top < first.bottom ? first.top : first.bottom;
    return () => buildCorners([first.x, top], second.top - gap.offset, second.x, second.top);
  }
  function planThroughMargin(first, second, { outward }) {
    const sameSide = margins.filter((margin) => margin?.outward === outward);
    const { edge, clearance } = sameSide.reduce((narrowest, margin) =>
      margin.clearance < narrowest.clearance ? margin : narrowest,
    );
    const [start, end] = [first, second].map((box) => addRunAbove(box, box.x, edge));
    const margin = addRun(`margin ${outward}`, first.top, second.top, clearance);
    return () => {
      const coordinates = [first.top - start.offset, edge + outward * margin.offset, second.top - end.offset];
      return buildCorners([first.x, first.top], ...coordinates, second.x, second.top);
    };
  }
  const plans = links.map((link, index) =>
    margins[index] ? planThroughMargin(...link, margins[index]) : planWithinGap(...link),
  );
  gaps.forEach(assignLanes);
  return plans.map((plan) => plan());
}

// Returns the points of a path from `start` through `coordinates`, which alternate between y and x.
function buildCorners(start, ...coordinates) {
  const points = [start];
  coordinates.forEach((coordinate, index) => points.push(points.at(-1).with(index % 2 ? 0 : 1, coordinate)));
  return points;
}

function buildPath(points) {
  const getCurveEnd = (corner, other) =>
    corner.map((value, axis) => value + Math.max(Math.min((other[axis] - value) / 2, CORNER_RADIUS), -CORNER_RADIUS));
  const bends = points
    .slice(1, -1)
    .map(
      (corner, index) => `L${getCurveEnd(corner, points[index])}Q${corner} ${getCurveEnd(corner, points[index + 2])}`,
    );
  return `M${points[0]}${bends.join("")}L${points.at(-1)}`;
}

// Redraws `svg`. A pair has `words`, `kind` and `weight`. `badges` maps a word to its text. Returns the pairs' paths.
function drawLinks(svg, words, pairs, badges) {
  const origin = svg.getBoundingClientRect();
  const usedIndices = new Set([...pairs.flatMap((pair) => pair.words), ...badges.keys()]);
  const boxes = new Map([...usedIndices].map((wordIndex) => [wordIndex, measureWord(words[wordIndex], origin)]));
  function addShape(tag, attributes) {
    const shape = svg.appendChild(document.createElementNS(svg.namespaceURI, tag));
    for (const [name, value] of Object.entries(attributes)) shape.setAttribute(name, value);
    return shape;
  }

  // The links of one word attach side by side, in the order that keeps them from crossing.
  function getEndpoint(pair, wordIndex) {
    const box = boxes.get(wordIndex);
    const getDistance = (otherPair) => boxes.get(otherPair.words.find((other) => other !== wordIndex)).x - box.x;
    const wordPairs = pairs.filter((otherPair) => otherPair.words.includes(wordIndex));
    wordPairs.sort((a, b) => Math.sign(getDistance(a)) - Math.sign(getDistance(b)) || getDistance(b) - getDistance(a));
    const step = Math.min(5, (0.6 * box.width) / wordPairs.length);
    return { ...box, x: box.x + step * (wordPairs.indexOf(pair) - (wordPairs.length - 1) / 2) };
  }

  svg.replaceChildren();
  const lines = [...svg.parentElement.querySelectorAll(".text, .label, .template")].flatMap((node) => [
    ...node.getClientRects(),
  ]);
  const links = pairs.map((pair) => pair.words.map((wordIndex) => getEndpoint(pair, wordIndex)));
  const paths = routeLinks(links, lines, origin).map((points, rank) => {
    const { kind, weight } = pairs[rank];
    return addShape("path", { d: buildPath(points), class: kind, "stroke-width": 1 + 1.4 * weight });
  });
  for (const [wordIndex, text] of badges) {
    const { left, top } = boxes.get(wordIndex);
    addShape("circle", { cx: left + 1, cy: top - 3, r: 6.5 });
    addShape("text", { x: left + 1, y: top - 3 }).textContent = text;
  }
  return paths;
}
