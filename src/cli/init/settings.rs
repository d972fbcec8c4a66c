//! The commented configuration that `init` writes.

use super::{Args, readers};

pub fn sink_kind(args: &Args) -> &str {
    let implied = match (&args.sink_stream, &args.sink_url) {
        (Some(_), _) => "firehose",
        (_, Some(url)) if url.starts_with("postgres") => "postgres",
        _ => "iceberg",
    };
    args.sink.as_deref().unwrap_or(implied)
}

pub fn render(args: &Args) -> String {
    let line = |key: &str, value: Option<&str>| {
        value.map(|value| format!("{key} = {}\n", toml::Value::from(value))).unwrap_or_default()
    };
    let source = match &args.stream {
        None => "kind = \"files\"\npath = \"stream\"            # JSON lines; or kind = \"kinesis\" with stream = \"NAME\"\n".into(),
        Some(stream) => format!(
            "kind = \"kinesis\"\n{}{}start = \"earliest\"         # or \"latest\", or a time; used only without a checkpoint\n\
             # dsql_cluster = \"ID\"      # with dsql_stream: notice when DSQL's stream is IMPAIRED or FAILED\n\
             # dsql_stream = \"ID\"\n\
             # kms_key = \"ARN\"          # a customer-managed key, for the policy; also under [state] and [sink]\n",
            line("stream", Some(stream)),
            line("consumer", args.consumer.as_deref())
        ),
    };
    let schema_and_database = match &args.database {
        None => "[schema]\nfile = \"schema.sql\"        # CREATE TABLE statements, such as the output of pg_dump -s\n\n\
                 # [database]               # gives the live schema, the first load, verify and repair\n\
                 # url = \"postgres://mirror@CLUSTER.dsql.us-east-1.on.aws/postgres\"\n"
            .into(),
        Some(url) => format!(
            "[schema]\n# file = \"schema.sql\"      # unset, the schema follows the database\n\n[database]\n{}\
             # watermark_table = \"public.dsql_mirror_watermarks\"   # the only thing ever written there\n\
             # verify_every = \"1d\"\n",
            line("url", Some(url))
        ),
    };
    let kind = sink_kind(args);
    let catalog = args.catalog.as_deref().or((kind == "iceberg").then_some("sqlite"));
    let deletes = (!args.readers.is_empty()).then(|| readers::deletes_for(&args.readers));
    let sink = [
        line("kind", Some(kind)),
        line("catalog", catalog),
        line("warehouse", args.warehouse.as_deref().or((catalog == Some("sqlite")).then_some("warehouse"))),
        line("location", args.location.as_deref()),
        line("url", args.sink_url.as_deref()),
        line("stream", args.sink_stream.as_deref()),
        line("mode", args.mode.as_deref()),
        deletes.map(|it| format!("deletes = \"{it}\"   # {}\n", readers::remark(it))).unwrap_or_default(),
    ];
    format!(
        "# dsql-mirror. Any key can be overridden, as DSQL_MIRROR__SECTION__KEY.\n\n[source]\n{source}\n{schema_and_database}\n\
         [tables]\n# include = [\"public.*\"]\n# exclude = [\"public.audit_*\"]\n\n\
         # [table.\"public.orders\"]\n# exclude_columns = [\"email\"]\n\n\
         # Checkpoints, tombstones and dead letters. It must outlive the worker: in a container, use S3.\n[state]\n{}\n\
         [sink]\n{}\n[commit]\n# interval = \"10s\"\n# consistency = \"transaction\"   # publish only whole transactions\n\n\
         [limits]\nmemory = \"512MiB\"\n",
        line("url", Some(args.state.as_deref().unwrap_or("state"))),
        sink.concat()
    )
}
