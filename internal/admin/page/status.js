// Polls status.json and shows it. The charts cover the time for which the page has been open.
import { box, chart, count, counted, percent, rate, seconds, text } from './draw.js';

const pollMilliseconds = 2000;
const keptPolls = 150;
const polls = [];

const show = (id, ...children) => document.getElementById(id).replaceChildren(...children.filter(Boolean));

// over applies figure to what each total of pick(status) has grown by from one poll to the next.
function over(pick, figure) {
  return polls.slice(1).map((status, i) => {
    const [before, after] = [pick(polls[i]), pick(status)];
    // A total that has fallen has started again, after a restart or a reload.
    const grown = (name) => (after?.[name] >= before?.[name] ? after[name] - before[name] : NaN);
    return { time: status.time, value: figure(grown, status.time - polls[i].time) };
  });
}

const perSecond = (name) => (grown, elapsed) => grown(name) / elapsed;
const latest = (pick, name) => over(pick, perSecond(name)).at(-1)?.value;

function sumOfRules({ rules }) {
  const sum = (name) => rules.reduce((total, rule) => total + rule[name], 0);
  return { hits: sum('hits'), misses: sum('misses'), saved: sum('saved'), loads: sum('loads'), errors: sum('errors') };
}

function showTotals(status) {
  const all = sumOfRules(status);
  const total = (title, figure, detail) => box('div', 'card', text('p', 'label', title), text('p', 'total', figure), text('p', 'detail', detail));
  show('totals',
    total('Queries saved', count(all.saved), 'reads without a load'),
    total('Hit ratio', percent(all.hits / (all.hits + all.misses)), `of ${counted(all.hits + all.misses, 'read')}`),
    total('Loads', count(all.loads), `${count(all.errors)} failed`),
    total('Commands', rate(latest((s) => s, 'commands')), `from ${counted(status.clients, 'client')}`));
}

function ruleCard(rule) {
  const pick = (status) => status.byName.get(rule.name);
  const hitRatio = over(pick, (grown) => grown('hits') / (grown('hits') + grown('misses')));
  const charts = hitRatio.some((point) => Number.isFinite(point.value)) ? [
    chart('saved', 'Queries saved', over(pick, perSecond('saved')), rate),
    chart('ratio', 'Hit ratio', hitRatio, percent, 1),
    chart('time', 'Mean load time', over(pick, (grown) => grown('loadSeconds') / grown('timedLoads')), seconds),
  ] : [text('p', 'empty idle', hitRatio.length > 0 ? 'No recent reads.' : 'Measuring…')];
  return box('article', 'card rule',
    box('div', '',
      text('p', 'name', rule.name),
      text('p', 'detail', rule.kind),
      text('p', 'detail', `${count(rule.saved)} saved, ${counted(rule.loads, 'load')}`),
      rule.errors > 0 && text('p', 'detail bad', `${count(rule.errors)} failed`),
      rule.holdPaused && text('p', 'detail bad', 'Not holding: fills seldom come in time')),
    ...charts);
}

function showHotKeys({ hotKeys }) {
  show('hot', hotKeys.length === 0 && text('p', 'empty', 'No key has been used in the last few seconds.'), ...hotKeys.map((key) => {
    const bar = text('div', 'bar', '');
    bar.style.width = `${(key.rate / hotKeys[0].rate) * 100}%`;
    return box('div', 'key',
      box('div', '', text('span', key.rule ? 'name' : 'name shape', key.name), key.db !== 0 && text('span', 'detail', ` db ${key.db}`)),
      box('div', '', bar),
      text('span', '', rate(key.rate)));
  }));
}

function server(name, state, healthy, detail, problem) {
  return box('div', 'server',
    box('div', 'heading', text('span', 'name', name), text('span', `pill ${healthy ? 'good' : 'bad'}`, state)),
    text('p', 'detail', detail),
    problem && text('p', 'detail bad', problem));
}

function sourceRows(source) {
  const { name, problem, feed } = source;
  const queries = latest((status) => status.sources.find((s) => s.name === name), 'queries');
  const state = problem ? 'Down' : source.breakerOpen ? 'Breaker open' : 'Up';
  const load = `${source.running} of ${source.limit} running, ${source.queued} queued`;
  return [
    server(name, state, state === 'Up', `${source.driver} · queries ${rate(queries)} · ${load}`, problem),
    feed && server(`${name}: change feed`, feed.problem ? 'Failing' : 'Up', !feed.problem,
      feed.following ? `Followed by this proxy · lag ${seconds(feed.lag)}` : `Not followed here · last report ${seconds(feed.lag)} ago`, feed.problem),
  ];
}

function showBehind({ redis, sources }) {
  show('behind',
    server('Redis', redis.problem ? 'Down' : 'Up', !redis.problem,
      `${counted(redis.connections, 'connection')} · ${counted(redis.errors, 'command')} left unanswered`, redis.problem),
    ...sources.flatMap(sourceRows),
    sources.length === 0 && text('p', 'server empty', 'No sources: only read-through rules, feeds and stock records need one.'));
}

function showState(problem, notices) {
  const state = document.getElementById('state');
  state.textContent = problem || 'Healthy';
  state.className = `pill ${problem ? 'bad' : 'good'}`;
  show('notices', ...notices.filter(Boolean).map((notice) => text('p', 'notice', notice)));
}

function showStatus(status) {
  const sourceFails = status.sources.some((s) => s.problem || s.breakerOpen || s.feed?.problem);
  showState(status.redis.problem ? 'Not relaying' : sourceFails && 'A source is failing', [
    status.reloadFailing && 'The last reload failed, so the file is not what is in force. The log says why.',
    status.restartPending && 'A changed setting waits for a restart. The log names it.',
  ]);
  showTotals(status);
  document.getElementById('no-rules').hidden = status.rules.length > 0;
  show('rules', ...status.rules.map(ruleCard));
  showHotKeys(status);
  showBehind(status);
}

async function fetchStatus() {
  const response = await fetch('status.json', { signal: AbortSignal.timeout(10000) });
  const status = { rules: [], hotKeys: [], sources: [], ...(await response.json()) };
  return { ...status, byName: new Map(status.rules.map((rule) => [rule.name, rule])) };
}

async function poll() {
  const status = await fetchStatus().catch(() => null);
  setTimeout(poll, pollMilliseconds);
  document.querySelector('main').classList.toggle('stale', !status);
  if (!status) {
    showState('No answer', ['The proxy does not answer. These are the last figures that it gave.']);
    return;
  }
  polls.push(status);
  polls.splice(0, polls.length - keptPolls);
  showStatus(status);
}

poll();
