package mysql

import (
	"slices"
	"strings"

	"github.com/pingcap/tidb/pkg/parser/ast"
)

// call notes a function whose result can change while its arguments stay the same.
// An unknown function may be a stored or loadable one, which can read tables.
func (b *builder) call(n *ast.FuncCallExpr) {
	name := n.FnName.L
	switch {
	case n.Schema.O != "":
		b.cannotSee("the function " + n.Schema.O + "." + n.FnName.O + "(), which may read tables")
	case name == "rownum", name == "current_role" && !b.server.mariaDB: // ROWNUM acts as a LIMIT, and on MySQL current_role may be a column.
		b.doubt("it has %s", strings.ToUpper(name))
	case name == "unix_timestamp" && len(n.Args) > 0, slices.Contains(pureFunctions, name), strings.HasPrefix(name, "'tidb`"): // the last are literals such as DATE '2020-01-01'
	case slices.Contains(clockFunctions, name):
		b.cannotSee("the clock, which " + name + "() reads")
	case slices.Contains(changingFunctions, name):
		b.cannotSee(name + "(), whose result changes by itself")
	default:
		b.cannotSee("the function " + n.FnName.O + "(), which may read tables")
	}
}

var (
	clockFunctions = strings.Fields(`curdate current_date current_time current_timestamp curtime localtime localtimestamp now sysdate
		unix_timestamp utc_date utc_time utc_timestamp`)
	changingFunctions = slices.Concat(clockFunctions, strings.Fields(`connection_id current_role current_user found_rows get_lock is_free_lock is_used_lock
		last_insert_id lastval load_file nextval rand random_bytes release_lock row_count session_user setval sys_guid system_user user uuid uuid_short version`))
	// pureFunctions are built in, and depend only on their arguments and the session's settings. The parser has nodes of its own for CAST and aggregates.
	pureFunctions = strings.Fields(`coalesce greatest if ifnull interval isnull least nullif nvl nvl2 grouping database schema sleep
		abs acos asin atan atan2 bit_count ceil ceiling conv cos cot crc32 degrees exp floor ln log log10 log2 mod pi pow power radians round sign sin sqrt tan truncate
		ascii bin bit_length char char_func char_length character_length charset chr collation concat concat_ws convert elt export_set field find_in_set format
		from_base64 hex insert insert_func instr lcase left length locate lower lpad ltrim make_set mid natural_sort_key oct octet_length ord position quote
		regexp_instr regexp_like regexp_replace regexp_substr repeat replace reverse right rpad rtrim soundex space strcmp substr substring substring_index
		to_base64 to_char trim ucase unhex upper weight_string
		add_months adddate addtime convert_tz date date_add date_format date_sub datediff day dayname dayofmonth dayofweek dayofyear extract from_days
		from_unixtime get_format hour last_day makedate maketime microsecond minute month monthname period_add period_diff quarter sec_to_time second
		str_to_date subdate subtime time time_format time_to_sec timediff timestamp timestampadd timestampdiff to_days to_seconds week weekday weekofyear year yearweek
		aes_decrypt aes_encrypt bin_to_uuid compress inet6_aton inet6_ntoa inet_aton inet_ntoa is_ipv4 is_ipv6 is_uuid md5 sha sha1 sha2 uncompress uuid_to_bin any_value
		json_array json_array_append json_array_insert json_compact json_contains json_contains_path json_depth json_exists json_extract json_insert json_keys
		json_length json_memberof json_merge json_merge_patch json_merge_preserve json_object json_overlaps json_pretty json_query json_quote json_remove
		json_replace json_search json_set json_type json_unquote json_valid json_value
		point st_asbinary st_asgeojson st_astext st_contains st_distance st_distance_sphere st_geomfromtext st_intersects st_latitude st_longitude st_within st_x st_y`)
)
