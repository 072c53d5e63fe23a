// What else goes on while a GET on a shared ioredis connection is held. Arguments: Redis's URL, the scenario.
import { setTimeout as sleep } from 'node:timers/promises';
import { Redis } from 'ioredis';
import Redlock from 'redlock';

const [url, name] = process.argv.slice(2);
const [shared, other] = [new Redis(url), new Redis(url)];

async function cached(key, load) {
  let value = await shared.get(key);
  if (value === null) {
    await shared.set(key, value = await load(), 'EX', 300);
  }
  return value;
}

const scenario = {
  async 'loader needs a reply'() {
    await shared.set('title', 'page');
    return Promise.all([1, 2, 3, 4].map(() => cached('app::home', () => shared.get('title'))));
  },

  // Each reads the other's key twice, since the first repeat is free.
  async 'callers need each other'() {
    const twice = (key) => async () => {
      await Promise.all([shared.get(key), shared.get(key)]);
      return 'page';
    };
    return Promise.all([cached('app::a', twice('app::b')), cached('app::b', twice('app::a'))]);
  },

  // The lock is under the rule too. It is kept for longer than its TTL, and every renewal is behind a held GET.
  async redlock() {
    const ttl = 2000;
    const [owner, rival] = [shared, other].map((client) => new Redlock([client], { retryCount: 0 }));
    const rivalTries = () => rival.acquire(['app::lock'], ttl).then(() => 'entered', () => 'excluded');
    const outcomes = new Set();
    let lock = await owner.acquire(['app::lock'], ttl);
    for (let i = 0, end = Date.now() + 1.25 * ttl; Date.now() < end; i++) {
      await other.get(`app::never${i}`);
      [, lock] = await Promise.all([shared.get(`app::never${i}`), lock.extend(ttl)]);
      outcomes.add(await rivalTries());
      await sleep(100);
    }
    await lock.release();
    return [...outcomes, await rivalTries()];
  },
}[name];

console.log(...await scenario());
await Promise.all([shared.quit(), other.quit()]);
