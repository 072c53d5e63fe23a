// Takes one client library on the tour of tour_test.go. Arguments: Redis's URL, the library.
import { Redis } from 'ioredis';
import { createClient } from 'redis';

const [url, name] = process.argv.slice(2);
const lua = "return redis.call('INCRBY', KEYS[1], ARGV[1])";

const replies = async (batch) => (await batch.exec()).map(([error, reply]) => error ?? reply);

const library = {
  ioredis: {
    connect: () => new Redis(url),
    pipeline: (client, queue) => replies(queue(client.pipeline())),
    transaction: (client, queue) => replies(queue(client.multi())),
    script(client, key, n) {
      client.defineCommand('add', { numberOfKeys: 1, lua });
      return client.add(key, n);
    },
    subscribe: (client, channel, listener) => client.on('message', (_, text) => listener(text)).subscribe(channel),
  },
  'node-redis': {
    connect: () => createClient({ url }).connect(),
    pipeline: (client, queue) => queue(client.multi()).execAsPipeline(),
    transaction: (client, queue) => queue(client.multi()).exec(),
    script: async (client, key, n) => client.evalSha(await client.scriptLoad(lua), { keys: [key], arguments: [n] }),
    subscribe: (client, channel, listener) => client.subscribe(channel, listener),
  },
}[name];

const report = (step, ...results) => console.log(step, ...results.map((result) => String(result ?? 'nil')));

const client = await library.connect();
report('handshake', await client.ping());
report('pipeline', ...await library.pipeline(client, (batch) => batch.incr('n').get('user:1').incr('n')));
report('transaction', ...await library.transaction(client, (batch) => batch.incr('n').get('user:2').incr('n')));
report('script', await library.script(client, 'n', '10'));

const subscriber = await library.connect();
let hear;
const heard = new Promise((resolve) => { hear = resolve; });
await library.subscribe(subscriber, 'news', hear);
await client.publish('news', 'hello');
report('subscription', await heard);

report('read-through', await client.get('user:3'), await client.get('user:404'));
await Promise.all([client.quit(), subscriber.quit()]);
