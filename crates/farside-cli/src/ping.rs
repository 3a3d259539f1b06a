//! `farside ping`

use std::thread;
use std::time::Duration;

use farside::{Context, Endpoint, Error, Incoming, PassedOver, Path, RailCounters};
use serde_json::{Value, json};

use crate::failure::{Failure, Result, note};
use crate::{echo, output};

#[derive(Debug, clap::Args)]
pub struct Args {
    #[arg(
        value_name = "ADDR",
        help = "The listener's address: host:port, [IPv6]:port, or a bare host or IP"
    )]
    address: String,
    /// Listen at ADDR, and answer pings until stopped
    #[arg(long)]
    listen: bool,
    /// Allow only these transports, as in verbs or shm,tcp
    #[arg(long, value_name = "LIST")]
    transport: Option<String>,
    /// Use only this RDMA device, as in mlx5_0 or mlx5_0:1
    #[arg(long, value_name = "NAME")]
    device: Option<String>,
    /// How many round trips to time
    #[arg(long, short, default_value_t = 100, conflicts_with = "listen")]
    #[arg(value_parser = clap::value_parser!(u32).range(1..=10_000_000))]
    count: u32,
    /// Print one JSON object a line
    #[arg(long)]
    json: bool,
}

pub fn run(args: &Args) -> Result {
    let context = Context::with_config(crate::settings(&[
        ("transports", args.transport.as_deref()),
        ("devices", args.device.as_deref()),
    ])?)?;
    if args.listen {
        return listen(&context, args);
    }
    let timeout = farside::parse_duration(context.config().get("connect_timeout")?.value())?;
    let server = context.worker()?.connect_with(&args.address, echo::GREETING);
    let server = server.map_err(|error| explain(error, args))?;
    echo::check(&server, timeout)?;
    let round_trip = echo::round_trip(&server, args.count)?;
    let rails = server.rails();
    server.close()?;
    describe(&server, &rails, Some(round_trip), args.json)
}

/// The library blames its setting for what `--transport` has ruled out. The user never set that.
fn explain(error: Error, args: &Args) -> Failure {
    const SETTING: &str = "FARSIDE_TRANSPORTS does not allow it on this side";
    let text = error.to_string();
    if args.transport.is_none() || !text.contains(SETTING) {
        return error.into();
    }
    let text = text.replace(SETTING, "--transport leaves it out");
    Failure::Failed(format!("{text} (without --transport, the best one that works is used)"))
}

fn listen(context: &Context, args: &Args) -> Result {
    let worker = context.worker()?;
    let listener = worker.listen(&args.address)?;
    let address = listener.local_addr();
    if args.json {
        output::json(&json!({"listening": address.to_string()}))?;
    } else {
        output::line(format!("listening on {address}"))?;
    }
    loop {
        let caller = listener.incoming()?;
        if caller.data() != echo::GREETING {
            caller.reject("this is \"farside ping --listen\", which answers only pings");
            continue;
        }
        let (context, json, from) = (context.clone(), args.json, caller.peer_addr());
        let started = thread::Builder::new().spawn(move || {
            if let Err(Failure::Failed(why) | Failure::Usage(why)) = answer(&context, caller, json)
            {
                note(format!("the ping from {from} failed: {why}"));
            }
        });
        if let Err(cause) = started {
            note(format!("cannot start a thread for {from}: {cause}"));
        }
    }
}

fn answer(context: &Context, caller: Incoming, json: bool) -> Result {
    let client = context.worker()?.accept(caller)?;
    // A listener outlives the reader of its output.
    let _ = describe(&client, &client.rails(), None, json);
    echo::serve(context, &client)
}

fn describe(
    peer: &Endpoint,
    rails: &[RailCounters],
    round_trip: Option<Duration>,
    json: bool,
) -> Result {
    let micros = round_trip.map(|time| time.as_nanos() as f64 / 1e3);
    let (address, transport) = (peer.peer_addr(), peer.transport());
    if json {
        let path = |path: &Path| {
            json!({
                "device": path.device,
                "port": path.port,
                "gid_index": path.gid_index,
                "gid": path.gid.to_string(),
                "mtu": path.mtu,
            })
        };
        let rail = |rail: &RailCounters| {
            let mut object = path(&rail.path);
            object["failure"] = json!(rail.failure);
            object["losses"] = json!(rail.losses);
            object["bytes_sent"] = json!(rail.bytes_sent);
            object["bytes_received"] = json!(rail.bytes_received);
            object
        };
        let passed =
            |it: &PassedOver| json!({"transport": it.transport.name(), "reason": it.reason});
        return output::json(&json!({
            "peer": address.to_string(),
            "transport": transport.name(),
            "rtt_us": micros,
            "paths": Value::from_iter(peer.paths().iter().map(path)),
            "rails": Value::from_iter(rails.iter().map(rail)),
            "passed_over": Value::from_iter(peer.passed_over().iter().map(passed)),
        }));
    }
    let mut lines = vec![match micros {
        Some(micros) => {
            format!("{address} over {transport}: data checked, round trip {micros:.1} us")
        }
        None => format!("ping from {address} over {transport}"),
    }];
    lines.extend(rails.iter().map(
        |RailCounters { path, failure, bytes_sent, bytes_received, .. }| match (failure, round_trip)
        {
            (Some(why), _) => format!("  through {path}: lost: {why}"),
            (None, Some(_)) => {
                format!("  through {path}: {bytes_sent} bytes sent, {bytes_received} received")
            }
            (None, None) => format!("  through {path}"),
        },
    ));
    lines.extend(peer.passed_over().iter().map(|why| format!("  not {why}")));
    output::line(lines.join("\n"))
}
