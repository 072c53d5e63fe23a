// Polls status.json and shows it. The proxy keeps the history. The page adds only what it saw before the proxy restarted.
import { box, keyed, show } from './dom.js';
import { bar, chart, clock, format, period } from './draw.js';

const pollMilliseconds = 2000;
const hour = 3600000;
const shortestChart = 60000;
const shownProblems = 4;
const shownEvents = 5;
const recoveryShownFor = 5 * 60000;

const byId = (id) => document.getElementById(id);
let status = null;
let received = 0; // when status came, on the browser's clock
let answering = true;
let earlier = { events: [], points: new Map() };

const severity = (problem) => (problem ? (problem.critical ? 'critical' : 'warning') : 'good');
// The effects of a problem can outlast it by seconds, and must not contradict a header that says Healthy.
const problemOf = (subject) => (status.problems.some((p) => !p.effect) ? status.problems.find((p) => p.subject === subject) : undefined);
const age = () => Date.now() - received;
const pointsOf = ({ values }) => status.times.map((time, i) => ({ time, value: values[i] }));
const allPointsOf = (drawn) => [...(earlier.points.get(drawn.title) ?? []), ...pointsOf(drawn)];

// While the proxy does not answer, the charts' time axis keeps moving, so that the gap is seen to grow.
function chartSpan() {
  const to = status.time + (answering ? 0 : age());
  const first = allPointsOf(status.charts[0])[0]?.time ?? to;
  return { from: Math.max(to - hour, Math.min(first, to - shortestChart)), to };
}

function rememberBefore(next) {
  const recent = (time) => time > next.time - hour;
  const gap = { time: status.time, value: null };
  const restart = {
    title: `The proxy restarted: process ${status.pid}, version ${status.version}, was replaced`,
    severity: 'warning', start: status.time, end: Math.max(next.started, status.time),
  };
  earlier = {
    events: [...earlier.events, ...status.events.map((e) => ({ ...e, end: e.end || status.time })), restart].filter((e) => recent(e.end)),
    points: new Map(status.charts.map((drawn) => [drawn.title, [...allPointsOf(drawn).filter((p) => recent(p.time)), gap]])),
  };
}

// folded shows the first rows, and the others on request.
const folded = (rows, shown, className) => [
  ...rows.slice(0, shown),
  rows.length > shown && box('details', className, box('summary', '', `${rows.length - shown} more`), ...rows.slice(shown)),
];

const causeOf = ({ cause, key }) => [cause && box('p', 'cause', cause), key && box('p', 'cause', `Key: ${key}`)];

function showState() {
  const silence = { title: 'The proxy does not answer', critical: true, detail: status && `The figures are from ${clock(status.time)}.` };
  const problems = answering ? status.problems.filter((problem) => !problem.effect) : [silence];
  const row = (problem) => keyed(problem.title, box('div', 'problem',
    box('b', '', problem.title), problem.detail && box('span', '', ` ${problem.detail}`), ...causeOf(problem)));
  const recovered = answering && status.events.filter((e) => e.recovered && status.time - e.end < recoveryShownFor).sort((a, b) => a.end - b.end).at(-1);
  byId('state').className = `${severity(problems[0])} ${answering ? '' : 'silent'}`;
  document.title = `${problems[0]?.title ?? 'Healthy'} · cacheproxy`;
  show('state',
    problems.length === 0 && box('p', '', box('b', '', 'Healthy'), recovered && ` Recovered at ${clock(recovered.end)} from “${recovered.title}”.`),
    ...folded(problems.map(row), shownProblems, 'problem'));
}

function showIdentity() {
  const { instance, version, rulesHash, started } = status;
  show('identity',
    box('span', '', `${instance || location.host} · version ${version} · rules ${rulesHash} · started ${new Date(started).toLocaleString('en-GB')} · `),
    box('span', 'age', `figures ${period(age() / 1000)} old`));
}

const figure = ({ title, unit, value }) => box('span', 'figure', box('span', 'detail', `${title} `), format(unit, value));

function troubleFirst(items, subjectOf) {
  const rank = (item) => ['critical', 'warning', 'good'].indexOf(severity(problemOf(subjectOf(item))));
  return items.toSorted((a, b) => rank(a) - rank(b));
}

function serverRow({ subject, name, kind, figures }) {
  const problem = problemOf(subject);
  const state = answering ? box('b', severity(problem), problem ? 'In trouble' : 'Up') : box('b', 'detail', 'Unknown');
  return keyed(subject, box('div', '',
    box('div', 'heading', box('span', '', box('span', 'name', name), box('span', 'detail', ` ${kind}`)), state),
    box('div', 'inline', ...figures.map(figure)),
    problem && box('p', severity(problem), problem.title)));
}

function eventRow(event) {
  const lasted = !event.recovered && event.end - event.start >= 1000;
  const when = clock(event.start) + (event.end === 0 ? ' until now' : lasted ? ` to ${clock(event.end)}` : '');
  const hot = event.hotKeys?.map((key) => `${key.name} ${format('rate', key.rate)}`).join(', ');
  return keyed(`${event.start} ${event.title}`, box('div', '',
    box('p', '', box('span', 'detail', `${when} `), box('span', event.end === 0 ? event.severity : '', event.title),
      event.recovered && ' ', event.recovered && box('span', 'good age', `Recovered at ${clock(event.end)}`)),
    ...causeOf(event),
    hot && box('p', 'detail', `Hot then: ${hot}`)));
}

// Ongoing events come first, and then the others from the newest to the oldest.
function showEvents() {
  const events = [...earlier.events, ...status.events].reverse().sort((a, b) => (b.end === 0) - (a.end === 0));
  show('events', ...folded(events.map(eventRow), shownEvents, 'list'), events.length === 0 && box('p', 'empty', 'Nothing has happened.'));
}

const remark = ({ text, setting, tone }, className) => box('span', `${className} ${tone}`, text, setting && ' ', setting && box('code', '', setting));

const shapeRow = ({ name, figures, advice }) => keyed(name, box('div', 'row',
  box('span', 'name', name), box('span', 'figures', ...figures.map(figure)), advice.text && remark(advice, 'wide remark')));

function ruleRow({ name, kind, figures = [], verdict, shapes = [], remarks = [], charts = [] }, span) {
  const problem = problemOf(`rule ${name}`);
  return keyed(name, box('div', 'rule',
    box('details', '',
      box('summary', 'row',
        box('span', 'title', box('span', 'name', name), box('span', 'detail', ` ${kind}`)),
        box('span', 'figures', ...figures.map(figure)),
        problem && box('b', `wide ${severity(problem)}`, problem.title),
        verdict && remark(verdict, 'wide verdict')),
      box('div', 'charts', ...charts.map((drawn) => chart(drawn, pointsOf(drawn), span)))),
    shapes.length > 0 && box('div', 'shapes', ...shapes.map(shapeRow)),
    ...remarks.map((said) => remark(said, 'remark'))));
}

function showRules() {
  const words = byId('filter').value.trim().toLowerCase();
  const rules = troubleFirst(status.rules.filter((rule) => `${rule.name} ${rule.kind}`.toLowerCase().includes(words)), (rule) => `rule ${rule.name}`);
  const span = chartSpan();
  byId('no-rules').hidden = status.rules.length > 0;
  byId('rules').hidden = byId('filter').hidden = status.rules.length === 0;
  show('rules', ...rules.map((rule) => ruleRow(rule, span)), rules.length === 0 && box('p', 'empty', 'No rule matches.'));
}

function showHotKeys() {
  const { hotKeys, pid } = status;
  show('hot', hotKeys.length === 0 && box('p', 'empty', 'No key has been used in the last few seconds.'),
    ...hotKeys.map((key) => keyed(`${key.db} ${key.name}`, box('div', 'key',
      box('div', '', box('span', key.rule ? 'name' : 'name shape', key.name), key.db !== 0 && box('span', 'detail', ` db ${key.db}`)),
      bar(key.rate / hotKeys[0].rate),
      box('span', '', format('rate', key.rate))))));
  show('hot-note', 'A key may be a secret, and shows only its shape, unless its rule loads it, invalidates it or is recomputable. To learn its name, run ',
    box('code', '', `kill -USR1 ${pid}`), ' where the proxy runs, and read the proxy\'s log.');
}

function showAll() {
  showState();
  if (!status) return;
  const span = chartSpan();
  showIdentity();
  show('servers', ...troubleFirst(status.servers, (server) => server.subject).map(serverRow));
  showEvents();
  show('rules-period', `last ${period(status.period)}`);
  show('totals', ...status.totals.map(({ title, unit, value }) => box('div', 'card',
    box('p', 'detail', `${title}, last ${period(status.period)}`), box('p', 'total', format(unit, value)))));
  show('charts', ...status.charts.map((drawn) => chart(drawn, allPointsOf(drawn), span)));
  showRules();
  showHotKeys();
  document.querySelector('main').hidden = false;
}

async function fetchStatus() {
  const opened = [...document.querySelectorAll('.rule:has(> [open])')].map((row) => ['chart', row.dataset.key]);
  const response = await fetch(`status.json?${new URLSearchParams(opened)}`, { signal: AbortSignal.timeout(8000) });
  return { problems: [], events: [], times: [], rules: [], hotKeys: [], ...(await response.json()) };
}

async function poll() {
  const next = await fetchStatus().catch(() => null);
  setTimeout(poll, pollMilliseconds);
  answering = next !== null;
  if (answering) {
    if (status && next.started !== status.started) rememberBefore(next);
    [status, received] = [next, Date.now()];
  }
  showAll();
}

byId('filter').addEventListener('input', showRules);
setInterval(() => status && showIdentity(), 1000);
poll();
