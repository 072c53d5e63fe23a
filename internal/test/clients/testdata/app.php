<?php
// Laravel's or Symfony's cache, with a process for each caller. app_test.go has the arguments and the requests.
require __DIR__ . '/installed.php';

use Illuminate\Cache\{RedisStore, Repository};
use Illuminate\Redis\RedisManager;
use Illuminate\Session\CacheBasedSessionHandler;
use Symfony\Component\Cache\Adapter\RedisAdapter;

[, $url, $count, $library] = $argv;

// The prefixes and the database are those of a new Laravel 8 application. Its sessions and locks use the cache's connection.
function laravel(string $url, Closure $load): array
{
    $redis = new RedisManager(null, 'phpredis', [
        'options' => ['prefix' => 'laravel_database_'],
        'cache' => ['url' => $url, 'database' => 1],
    ]);
    $cache = new Repository(new RedisStore($redis, 'laravel_cache', 'cache'));
    $sessions = new CacheBasedSessionHandler($cache, 120);
    return [
        'fetch' => fn ($key) => $cache->remember($key, 3600, $load),
        'get' => fn ($key) => $cache->get($key),
        'delete' => fn ($key) => [$cache->forget($key), 'done'][1],
        'lock' => fn ($key) => $cache->lock($key, 3600)->get() ? 'taken' : 'busy',
        'visit' => function ($id) use ($sessions) {
            $visits = (int) $sessions->read($id) + 1;
            $sessions->write($id, (string) $visits);
            return $visits;
        },
    ];
}

function symfony(string $url, Closure $load): array
{
    $cache = new RedisAdapter(RedisAdapter::createConnection($url), 'app', 3600);
    return [
        'fetch' => fn ($key) => $cache->get($key, $load),
        'get' => fn ($key) => $cache->getItem($key)->get(),
        'delete' => fn ($key) => [$cache->delete($key), 'done'][1],
    ];
}

for ($caller = 1; $caller < $count && pcntl_fork() !== 0; $caller++);
$test = fopen('php://fd/' . (2 + $caller), 'r+');
$verbs = $library($url, function () use ($test) {
    fwrite($test, "load\n");
    return trim(fgets($test));
});
while ($line = fgets($test)) {
    [$verb, $key] = explode(' ', trim($line));
    try {
        $answer = $verbs[$verb]($key) ?? 'nil';
    } catch (Throwable $e) {
        $answer = 'error: ' . $e->getMessage();
    }
    fwrite($test, "$answer\n");
}
while (pcntl_wait($status) > 0);
