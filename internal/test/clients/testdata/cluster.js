// Uses ioredis's Cluster client on three slots, then prints what it read and every port that it dialled. Argument: Redis's URL.
import net from 'node:net';
import { Cluster } from 'ioredis';

const dialled = new Set();
const createConnection = net.createConnection;
net.createConnection = (options, ...rest) => {
  dialled.add(Number(options.port));
  return createConnection(options, ...rest);
};

const cluster = new Cluster([process.argv[2]]);
const subscriber = cluster.duplicate();
const message = new Promise((resolve) => subscriber.on('message', (_, text) => resolve(text)));
await subscriber.subscribe('news');

const results = [];
for (const key of ['a', 'b', 'c']) {
  await cluster.multi().set(key, key).append(key, '!').exec();
  results.push(await cluster.get(key));
}
await cluster.publish('news', 'hello');
console.log(...results, await message, ...dialled);
await Promise.all([cluster.quit(), subscriber.quit()]);
