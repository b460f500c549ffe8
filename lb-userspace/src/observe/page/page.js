// @ts-check
// Polls overview.json, and draws it. Text from the daemon only ever becomes text nodes.

/**
 * As overview.rs sends them.
 * @typedef {{name: string, group: string, state: string, mood: 'bad' | 'notice' | 'good',
 *   note: string, share: ?number, flows: ?number, count: number, bytes: ?number}} Row
 * @typedef {{unix_ms: number, title: string, unit: string, flows: number, warnings: string[],
 *   services: Row[], backends: Row[], drops: Row[]}} Overview
 *
 * `position` is the daemon's order. `rates` ends with the newest of `times`.
 * @typedef {Row & {position: number, rates: number[], bits: ?number}} Line
 * @typedef {{heading: string, kind: string, cell: (line: Line) => string | Node,
 *   rank: (line: Line) => number}} Column
 * @typedef {{id: 'services' | 'backends' | 'drops', columns: Column[], order: Column,
 *   reversed: boolean, lines: Map<string, Line>, rates: number[]}} List
 */

const HISTORY = 120;
const ROWS_SHOWN = 100;
const WARNINGS_SHOWN = 8;
const PATIENCE_MS = 15000;

/** @param {string} heading @param {string} kind @param {Column['cell']} cell @returns {Column} */
const words = (heading, kind, cell) => ({ heading, kind, cell, rank: line => line.position });

/**
 * @param {string} heading @param {(line: Line) => number | null | undefined} read
 * @param {(value: number) => string} show @returns {Column}
 */
function number(heading, read, show = abbreviate) {
  /** @param {number | null | undefined} value */
  const text = value => (value == null ? '–' : show(value));
  return { heading, kind: 'number', cell: line => text(read(line)), rank: line => -(read(line) ?? 0) };
}

const pool = words('Pool', '', line => line.group);
const note = words('Note', 'note', line => line.note);
const rate = number('Rate', line => line.rates.at(-1));
const bits = number('Bits/s', line => line.bits);
/** @type {Column} */
const trend = { ...rate, heading: 'Trend', kind: '', cell: line => graph(line.rates) };
/** @type {Column} */
const state = {
  ...words('State', 'state', line => line.state),
  rank: line => ['bad', 'notice', 'good'].indexOf(line.mood),
};

/** @param {List['id']} id @param {Column} order @param {Column[]} columns @returns {List} */
const list = (id, order, columns) => ({ id, columns, order, reversed: false, lines: new Map(), rates: [] });

const services = list('services', state, [
  words('Service', '', line => line.name), pool, state, rate, bits, trend, note,
]);
const backends = list('backends', state, [
  words('Backend', '', line => line.name), pool, state,
  number('Share', line => line.share, share => `${(share * 100).toFixed(1)}%`),
  number('Flows', line => line.flows, String), rate, bits, trend, note,
]);
const drops = list('drops', rate, [
  words('Reason', '', line => line.name), words('Where', '', line => line.group),
  number('Total', line => line.count, String), rate, trend, note,
]);
const lists = [services, backends, drops];

const filter = /** @type {HTMLInputElement} */ (find('#filter'));
/** When each reading was taken. @type {number[]} */
const times = [];
/** @type {number[]} */
const flows = [];
let unit = '';

lists.forEach(drawHeadings);
filter.addEventListener('input', () => lists.forEach(drawList));
poll();

async function poll() {
  const lost = find('#lost');
  try {
    const reply = await fetch('overview.json', { signal: AbortSignal.timeout(PATIENCE_MS) });
    if (!reply.ok) throw new Error(await reply.text());
    take(await reply.json());
    lost.hidden = true;
  } catch (error) {
    lost.textContent = `These figures are old; trying again. ${error}`;
    lost.hidden = false;
  }
  // A large status is asked for less often.
  setTimeout(poll, 1000 + (services.lines.size + backends.lines.size) / 5);
}

/** @param {Overview} overview */
function take(overview) {
  const seconds = (overview.unix_ms - (times.at(-1) ?? NaN)) / 1000;
  if (seconds === 0) return;
  remember(times, overview.unix_ms);
  remember(flows, overview.flows);
  unit = overview.unit;
  lists.forEach(list => update(list, overview[list.id], seconds));

  find('#title').textContent = overview.title.replace(/^lodestone /, '');
  const warnings = overview.warnings.slice(0, WARNINGS_SHOWN);
  const more = overview.warnings.length - warnings.length;
  if (more > 0) warnings.push(`and ${more} more; see \`lodestone status\``);
  find('#warnings').replaceChildren(...warnings.map(warning => element('li', '', warning)));
  drawFigure('#graph-traffic', services.rates, ` ${unit}/s`);
  drawFigure('#graph-flows', flows, '');
  drawFigure('#graph-drops', drops.rates, ` ${unit}/s`);
  lists.forEach(drawList);
}

/** @param {List} list @param {Row[]} rows @param {number} seconds since the last reading, or NaN */
function update(list, rows, seconds) {
  /** A total that fell has started again from zero. @param {number} old @param {number} now */
  const perSecond = (old, now) => (now < old ? now : now - old) / seconds;
  const before = list.lines;
  let sum = 0;
  list.lines = new Map(rows.map((row, position) => {
    const key = `${row.group}\n${row.name}`;
    const old = before.get(key);
    /** @type {Line} */
    const line = { ...row, position, rates: old?.rates ?? [], bits: null };
    if (seconds > 0) {
      const rate = perSecond(old?.count ?? 0, row.count);
      remember(line.rates, rate);
      sum += rate;
      if (row.bytes !== null) line.bits = perSecond(old?.bytes ?? 0, row.bytes) * 8;
    }
    return [key, line];
  }));
  if (seconds > 0) remember(list.rates, sum);
}

/** @param {List} list */
function drawHeadings(list) {
  const headings = list.columns.map(column => {
    const button = element('button', '', column.heading);
    button.addEventListener('click', () => {
      list.reversed = list.order === column && !list.reversed;
      list.order = column;
      drawList(list);
    });
    return element('th', column.kind, button);
  });
  find(`#${list.id} thead`).replaceChildren(element('tr', '', ...headings));
}

/** Only the first rows are drawn, so that thousands cost the browser no more. @param {List} list */
function drawList(list) {
  const { id, columns, order, reversed } = list;
  const all = [...list.lines.values()];
  const wanted = filter.value.toLowerCase().split(/\s+/).filter(Boolean);
  const lines = all.filter(({ name, group, state, note }) =>
    wanted.every(word => `${name} ${group} ${state} ${note}`.toLowerCase().includes(word)));
  lines.sort((a, b) => (reversed ? -1 : 1) * (order.rank(a) - order.rank(b) || a.position - b.position));

  const rows = lines.slice(0, ROWS_SHOWN).map(line =>
    element('tr', line.mood, ...columns.map(column => element('td', column.kind, column.cell(line)))));
  find(`#${id} tbody`).replaceChildren(...rows);
  find(`#${id} table`).hidden = rows.length === 0;
  find(`#${id} small`).textContent = summary(all);
  find(`#${id} p`).textContent =
    rows.length < all.length ? `Showing ${rows.length} of ${all.length}. Filter or sort to see others.` : '';
  document.querySelectorAll(`#${id} th`).forEach((heading, index) => {
    const column = columns[index];
    const way = reversed === (column.kind === 'number') ? 'ascending' : 'descending';
    heading.ariaSort = column === order ? way : null;
    if (column === rate) /** @type {Element} */ (heading.firstChild).textContent = `${unit}/s`.replace(/^./, it => it.toUpperCase());
  });
}

/** "3 up, 1 down". @param {Line[]} lines */
function summary(lines) {
  /** @type {Map<string, number>} */
  const counts = new Map();
  for (const { state } of lines) if (state) counts.set(state, (counts.get(state) ?? 0) + 1);
  const parts = [...counts].sort((a, b) => b[1] - a[1]).map(([state, count]) => `${count} ${state}`);
  return lines.length === 0 ? 'none' : parts.join(', ');
}

/** @param {string} figure @param {number[]} values @param {string} suffix */
function drawFigure(figure, values, suffix) {
  const now = values.at(-1);
  find(`${figure} b`).textContent = now === undefined ? '–' : abbreviate(now) + suffix;
  find(`${figure} div`).replaceChildren(graph(values));
  const peak = abbreviate(Math.max(0, ...values));
  find(`${figure} small`).textContent = `peak ${peak} in the last ${Math.round(span() / 1000)} s`;
}

/** From zero to the peak, with the newest value at the right. @param {number[]} values */
function graph(values) {
  const [newest, peak, width] = [times.at(-1) ?? 0, Math.max(...values) || 1, span() || 1];
  const xs = times.slice(times.length - values.length).map(time => 100 - ((newest - time) / width) * 100);
  const points = values.map((value, index) => `${xs[index]},${99 - (value / peak) * 94}`).join(' ');
  const svg = shape('svg', { viewBox: '0 0 100 100', preserveAspectRatio: 'none', 'aria-hidden': 'true' });
  if (values.length > 1) {
    svg.append(shape('polygon', { points: `${xs[0]},100 ${points} 100,100` }), shape('polyline', { points }));
  }
  return svg;
}

/** The milliseconds that the graphs cover. */
function span() {
  return (times.at(-1) ?? 0) - (times[0] ?? 0);
}

/** @param {number[]} history @param {number} value */
function remember(history, value) {
  if (history.push(value) > HISTORY) history.shift();
}

/** @param {number} value */
function abbreviate(value) {
  const power = Math.min(4, Math.floor(Math.log10(Math.max(value, 1)) / 3));
  return power === 0 ? value.toFixed(0) : (value / 1000 ** power).toFixed(1) + ' kMGT'[power];
}

/** @param {string} selector */
function find(selector) {
  return /** @type {HTMLElement} */ (document.querySelector(selector));
}

/** @param {string} tag @param {string} className @param {(string | Node)[]} children */
function element(tag, className, ...children) {
  const made = Object.assign(document.createElement(tag), { className });
  made.append(...children);
  return made;
}

/** @param {string} tag @param {Record<string, string>} attributes */
function shape(tag, attributes) {
  const made = document.createElementNS('http://www.w3.org/2000/svg', tag);
  Object.entries(attributes).forEach(([name, value]) => made.setAttribute(name, value));
  return made;
}
