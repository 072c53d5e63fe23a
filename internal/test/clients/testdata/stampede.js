// Many callers want one key at once, as stampede_test.go describes.
// Arguments: Redis's URL, the library, the number of callers.
import { once } from 'node:events';
import { createKeyv } from '@keyv/redis';
import { createCache } from 'cache-manager';
import { Redis } from 'ioredis';

const [url, name, count] = process.argv.slice(2);
const gate = once(process.stdin.resume(), 'end');

async function load() {
  console.log('load');
  await gate;
  return 'page';
}

const shared = name === 'ioredis' && new Redis(url);
const newCaller = {
  async ioredis() {
    await shared.ping();
    return async () => {
      let value = await shared.get('app::home');
      if (value === null) {
        await shared.set('app::home', value = await load(), 'EX', 300);
      }
      return value;
    };
  },
  // One cache merges its own callers, so each caller here stands for a process.
  async 'cache-manager'() {
    const cache = createCache({ stores: [createKeyv(url, { namespace: 'app' })] });
    await cache.set('connected', true);
    return () => cache.wrap('home', load, 300_000);
  },
}[name];

const callers = await Promise.all(Array.from({ length: Number(count) }, newCaller));
const values = await Promise.all(callers.map((call) => call()));
process.stdout.write(`${values.join('\n')}\n`, () => process.exit());
