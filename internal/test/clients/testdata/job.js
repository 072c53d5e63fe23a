// Runs one BullMQ job and prints its result. Argument: Redis's URL.
import { once } from 'node:events';
import { Queue, QueueEvents, Worker } from 'bullmq';
import { Redis } from 'ioredis';

// BullMQ's workers insist on this setting.
const connection = new Redis(process.argv[2], { maxRetriesPerRequest: null });
const queue = new Queue('sums', { connection });
const events = new QueueEvents('sums', { connection });
const worker = new Worker('sums', async ({ data }) => data.a + data.b, { connection });
await Promise.all([events.waitUntilReady(), once(worker, 'ready')]);

const job = await queue.add('sum', { a: 20, b: 22 });
console.log(await job.waitUntilFinished(events), await job.getState());
await Promise.all([worker.close(), events.close(), queue.close()]);
await connection.quit();
