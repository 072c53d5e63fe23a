// ioredis by hand, or cache-manager. app_test.go has the arguments and the requests.
// A further argument is the number of ioredis connections that the callers share.
import { Socket } from 'node:net';
import { createInterface } from 'node:readline';

const [url, count, library, connections] = process.argv.slice(2);

const newCaller = await {
  async ioredis() {
    const { Redis } = await import('ioredis');
    const clients = Array.from({ length: Number(connections) }, () => new Redis(url, { keyPrefix: 'app:' }));
    return (i, load) => {
      const client = clients[i % clients.length];
      return {
        async fetch(key) {
          let value = await client.get(key);
          if (value === null) {
            await client.set(key, value = await load(), 'EX', 3600);
          }
          return value;
        },
        get: (key) => client.get(key),
        delete: (key) => client.del(key).then(() => 'done'),
        lock: async (key) => (await client.set(key, 1, 'EX', 3600, 'NX') ? 'taken' : 'busy'),
      };
    };
  },
  // One cache merges its own callers, so each caller here stands for a process.
  async 'cache-manager'() {
    const [{ createKeyv }, { createCache }] = await Promise.all([import('@keyv/redis'), import('cache-manager')]);
    return (_, load) => {
      const cache = createCache({ stores: [createKeyv(url, { namespace: 'app' })] });
      return {
        fetch: (key) => cache.wrap(key, load, 3_600_000),
        get: (key) => cache.get(key),
        delete: (key) => cache.del(key).then(() => 'done'),
      };
    };
  },
}[library]();

await Promise.all(Array.from({ length: Number(count) }, async (_, i) => {
  const test = new Socket({ fd: 3 + i });
  const lines = createInterface({ input: test })[Symbol.asyncIterator]();
  const nextLine = async () => (await lines.next()).value;
  const verbs = newCaller(i, () => {
    test.write('load\n');
    return nextLine();
  });
  for (let line; (line = await nextLine());) {
    const [verb, key] = line.split(' ');
    test.write(`${await verbs[verb](key).catch((e) => `error: ${e.message}`) ?? 'nil'}\n`);
  }
}));
process.exit();
