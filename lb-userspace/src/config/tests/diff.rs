use super::{values::EVERYTHING, *};

#[test]
fn a_difference_reads_line_by_line() {
    let old = web("", "backends = ['10.0.2.1', '10.0.2.2']\n[pool.old]");
    let new = web(
        "listen = '192.0.2.10:443/tcp'\nforward = 'gre'",
        "backends = [{ address = '10.0.2.2', weight = 3 }, { address = '10.0.2.3', backup = true }]\n\
         check = { type = 'http', path = '/up', fall = 5 }\n\
         [pool.new]\nbackends = 'a.test'\nslow_start = '1m'",
    );
    let expected = r#"- service.web.listen: 192.0.2.10:80/tcp
+ service.web.listen: 192.0.2.10:443/tcp
~ service.web.forward: gue -> gre
+ pool.new
+ pool.new.backends: a.test
+ pool.new.slow_start: 1m
- pool.old
- pool.web.backends: 10.0.2.1
~ pool.web.backends[10.0.2.2].weight: 1 -> 3
+ pool.web.backends: 10.0.2.3 (backup = true)
~ pool.web.check: default -> http (path = "/up", fall = 5)
"#;
    assert_eq!(diff(&accept(&old), &accept(&new)).to_string(), expected);
}

#[test]
fn order_is_no_difference() {
    let old = accept(EVERYTHING);
    let mut new = old.clone();
    new.node.interfaces.reverse();
    new.services.values_mut().for_each(|service| service.listen.reverse());
    for pool in new.pools.values_mut() {
        pool.backends.reverse();
        pool.checks.iter_mut().for_each(|checks| checks.reverse());
    }
    assert_eq!(diff(&old, &new), Diff::default());
}

#[test]
fn no_edit_to_a_digit_goes_unseen() {
    let old = accept(EVERYTHING);
    let mut seen = 0;
    for (at, _) in EVERYTHING.match_indices(|c: char| c.is_ascii_digit()) {
        let mut text = EVERYTHING.to_owned();
        text.replace_range(at..=at, "2");
        if let Ok(new) = parse("lb.toml", &text) {
            assert_eq!(diff(&old, &new).is_empty(), old == new, "{text}");
            seen += usize::from(old != new);
        }
    }
    assert!(seen > 100);
}
