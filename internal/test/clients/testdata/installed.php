<?php
// Loads what app.php needs, and fails if any of it is missing.
require_once 'Illuminate/Cache/autoload.php';
require_once 'Illuminate/Redis/autoload.php';
require_once 'Illuminate/Session/autoload.php';
require_once 'Symfony/Component/Cache/autoload.php';
new Redis();
