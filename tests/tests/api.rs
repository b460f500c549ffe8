//! The gRPC API and the client, against a real daemon.

use std::collections::BTreeMap;

use lb_tests::{Family::V4, Nginx, Process, Signal, Site, VIP, http, wait_until};
use lodestone::{
    api::{self, proto::*},
    client::Client,
};
use serde_json::Value;
use tonic::{Code, Response};

#[test]
fn grpcurl_needs_no_files() {
    let site = Site::builder().backends(2).build();
    let _servers: Vec<_> = site.backends.iter().map(|backend| Nginx::start(backend)).collect();
    let lb = site.balancer();
    let _daemon = lb.start_balancer(&format!(
        "{}[service.web]\nlisten = [\"{}:80/tcp\"]\npool = \"web\"\nforward = \"nat\"\n\
         [pool.web]\nbackends = [\"10.0.1.101\"]\n",
        site.config_head(),
        VIP.v4
    ));
    let grpcurl = |data: &str, verb: &str| {
        lb.sh(&format!("grpcurl -plaintext {data} unix://{} {verb}", lb.socket().display()))
    };

    assert!(grpcurl("", "list").contains("lodestone.v1.Balancer"));
    assert!(grpcurl("", "describe lodestone.v1.Balancer.DrainBackend").contains("Stops new"));
    let health: Value = serde_json::from_str(&grpcurl("", "grpc.health.v1.Health/Check")).unwrap();
    assert_eq!(health["status"], "SERVING");

    let second = r#"-d '{"pool": "web", "address": "10.0.1.102"}'"#;
    grpcurl(second, "lodestone.v1.Balancer/AddBackend");
    lb.wait_until_all_up();
    assert_eq!(http::spread(&site.client, VIP.port(V4, 80), 40).len(), 2);
    grpcurl(second, "lodestone.v1.Balancer/DrainBackend");
    assert_eq!(http::spread(&site.client, VIP.port(V4, 80), 40)["b1"], 40);
}

#[tokio::test(flavor = "multi_thread")]
async fn a_refused_call_has_the_right_code_and_changes_nothing() {
    let (site, _daemon, mut api) = unchecked(2, "").await;
    let before = members(&mut api).await;
    let stored = || std::fs::read(site.balancer().state_dir().join("state.json")).unwrap();
    let stored_before = stored();

    let add = |pool: &str, address: &str, weight| AddBackendRequest {
        pool: pool.into(),
        address: address.into(),
        weight,
        ..Default::default()
    };
    for (request, code, words) in [
        (add("wbe", "10.0.1.103", None), Code::NotFound, "wbe"),
        (add("", "10.0.1.103", None), Code::InvalidArgument, "pool"),
        (add(&"w".repeat(1 << 20), "10.0.1.103", None), Code::InvalidArgument, "pool"),
        (add("web", "", None), Code::InvalidArgument, "address"),
        (add("web", "10.0.1.300", None), Code::InvalidArgument, "10.0.1.300"),
        (add("web", &"\u{e9}\n".repeat(1 << 18), None), Code::InvalidArgument, "address"),
        (add("web", "10.0.1.103", Some(u32::MAX)), Code::InvalidArgument, "weight"),
    ] {
        assert_refused(api.add_backend(request).await, code, words);
    }
    assert_refused(api.drain_backend(backend("10.0.1.9")).await, Code::NotFound, "10.0.1.9");
    let both = BackendRequest { all_pools: true, ..backend("10.0.1.101") };
    assert_refused(api.drain_backend(both).await, Code::InvalidArgument, "not both");
    let (pool, address) = ("web".to_owned(), "10.0.1.101".to_owned());
    let no_weight =
        SetWeightRequest { pool: pool.clone(), address: address.clone(), ..Default::default() };
    assert_refused(api.set_weight(no_weight).await, Code::InvalidArgument, "weight");
    for (addresses, words) in [
        (&[][..], "allow_empty"),
        (&["10.0.1.103", "nonsense address"], "backends[1]"),
        (&["10.0.1.103", "10.0.1.103"], "10.0.1.103"),
    ] {
        assert_refused(api.set_backends(set(addresses)).await, Code::InvalidArgument, words);
    }
    let apply = ApplyRequest { config: "[nodes]".into(), ..Default::default() };
    assert_refused(api.apply(apply).await, Code::InvalidArgument, "nodes");
    assert_refused(api.watch(WatchRequest { pool: "shop".into() }).await, Code::NotFound, "shop");
    let wait = api.wait_idle(WaitIdleRequest { pool, address, ..Default::default() }).await;
    let in_service = wait.unwrap().into_inner().message().await.unwrap_err();
    assert_eq!(in_service.code(), Code::FailedPrecondition);

    assert_eq!(members(&mut api).await, before);
    assert_eq!(stored(), stored_before);
}

#[tokio::test(flavor = "multi_thread")]
async fn watch_follows_set_backends_and_a_stalled_watcher_holds_nothing_up() {
    let (site, _daemon, mut api) = unchecked(3, "").await;
    let watch = WatchRequest { pool: "web".into() };
    let mut views = api.watch(watch.clone()).await.unwrap().into_inner();
    assert_eq!(usable(&views.message().await.unwrap().unwrap()).len(), 3);

    api.set_backends(set(&["10.0.1.103", "10.0.1.101"])).await.unwrap();
    assert_eq!(usable(&views.message().await.unwrap().unwrap()), ["10.0.1.101", "10.0.1.103"]);
    let again = api.set_backends(set(&["10.0.1.101", "10.0.1.103"])).await.unwrap();
    assert_eq!(again.into_inner().changes, [""; 0]);

    // Nobody reads this one, and the views outgrow every buffer on the way.
    let mut other = api::connect(&site.balancer().socket()).await.unwrap();
    let mut stalled = other.watch(watch).await.unwrap().into_inner();
    let many: Vec<_> =
        (0..2000).map(|n| format!("fd99:aaaa:bbbb:cccc:dddd:eeee:1:{n:x}")).collect();
    site.balancer().sh("ip route add unreachable fd99::/16");
    let many: Vec<_> = many.iter().map(String::as_str).chain(["10.0.1.101"]).collect();
    api.set_backends(set(&many)).await.unwrap();
    for weight in 2..=60 {
        let BackendRequest { pool, address, all_pools } = backend("10.0.1.101");
        let request = SetWeightRequest { pool, address, all_pools, weight: Some(weight) };
        api.set_weight(request).await.unwrap();
    }
    let mut seen = 1;
    while stalled.message().await.unwrap().unwrap().backends[0].weight != 60 {
        seen += 1;
    }
    assert!(seen < 60, "it was sent all {seen} views");

    let config = site.config(&site.backend_ips(V4), "", "").replace("web", "shop");
    api.apply(ApplyRequest { config, ..Default::default() }).await.unwrap();
    assert_eq!(stalled.message().await.unwrap_err().code(), Code::NotFound);
}

#[tokio::test(flavor = "multi_thread")]
async fn the_client_picks_as_the_daemon_does_and_outlives_a_restart() {
    let (site, mut daemon, mut api) = unchecked(3, "").await;
    let lb = site.balancer();
    let client = Client::follow(lb.socket(), "web").await.unwrap();
    assert!(Client::follow(lb.socket(), "shop").await.is_err());
    let keys: Vec<_> = (0..100).map(|n| format!("user {n}")).collect();
    let picks = || -> Vec<_> {
        keys.iter().map(|key| client.pick(key.as_bytes()).unwrap().endpoint().to_string()).collect()
    };
    let before = picks();

    api.drain_backend(backend("10.0.1.102")).await.unwrap();
    wait_until("the client hears of the drain", || client.backends().len() == 2);
    for ((key, before), after) in keys.iter().zip(&before).zip(picks()) {
        assert_eq!(pick(&mut api, key).await, after);
        assert_eq!(*before != after, before == "10.0.1.102", "only its keys move");
    }

    daemon.stop(Signal::SIGKILL);
    assert_eq!(client.backends().len(), 2);
    let _daemon =
        lb.start_balancer(&std::fs::read_to_string(lb.dir().join("lodestone.toml")).unwrap());
    lb.lodestone("backend enable web 10.0.1.102");
    wait_until("the client is back in touch", || picks() == before);
}

#[tokio::test(flavor = "multi_thread")]
async fn pick_follows_the_scheduler_and_fails_when_nobody_is_usable() {
    let (site, _daemon, mut api) = unchecked(2, "scheduler = \"round-robin\"").await;
    site.balancer().lodestone("backend weight web 10.0.1.101 3");
    let mut counts = BTreeMap::<_, u32>::new();
    for _ in 0..40 {
        *counts.entry(pick(&mut api, "").await).or_default() += 1;
    }
    assert_eq!(counts.into_values().collect::<Vec<_>>(), [30, 10]);

    api.set_backends(SetBackendsRequest { allow_empty: true, ..set(&[]) }).await.unwrap();
    let nobody = api.pick(PickRequest { pool: "web".into(), key: String::new() }).await;
    assert_refused(nobody, Code::Unavailable, "web");
    lb_tests::wait_until("the removed backends are idle", || {
        !site.balancer().try_lodestone("ready").succeeded()
    });
    let readiness = api.get_readiness(GetReadinessRequest::default()).await.unwrap().into_inner();
    assert_eq!(readiness.reasons, ["service web: pool web has no backends"]);
}

/// A daemon whose backends are up for merely being there.
async fn unchecked(backends: u8, pool: &str) -> (Site, Process, api::Client) {
    let site = Site::builder().backends(backends).build();
    let pool = format!("check = {{ type = \"none\" }}\n{pool}");
    let daemon = site.balancer().start_balancer(&site.config(&site.backend_ips(V4), "", &pool));
    site.balancer().wait_until_all_up();
    let api = api::connect(&site.balancer().socket()).await.unwrap();
    (site, daemon, api)
}

fn backend(address: &str) -> BackendRequest {
    BackendRequest { pool: "web".into(), address: address.into(), all_pools: false }
}

fn set(addresses: &[&str]) -> SetBackendsRequest {
    let backend = |address: &&str| Backend { address: (*address).into(), ..Default::default() };
    let backends = addresses.iter().map(backend).collect();
    SetBackendsRequest { pool: "web".into(), backends, allow_empty: false }
}

fn usable(view: &PoolView) -> Vec<&str> {
    view.backends.iter().map(|backend| backend.address.as_str()).collect()
}

async fn members(api: &mut api::Client) -> Vec<PoolStatus> {
    api.get_status(GetStatusRequest::default()).await.unwrap().into_inner().pools
}

async fn pick(api: &mut api::Client, key: &str) -> String {
    api.pick(PickRequest { pool: "web".into(), key: key.into() })
        .await
        .unwrap()
        .into_inner()
        .address
}

#[track_caller]
fn assert_refused<T>(reply: Result<Response<T>, tonic::Status>, code: Code, words: &str) {
    let status = reply.err().expect("a refusal");
    assert!(status.code() == code && status.message().contains(words), "{words:?}: {status:?}");
}
