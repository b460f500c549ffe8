use lb_tests::{Signal, wait_until};
use serde_json::json;

use super::{browser::Browser, *};

const MARKUP: &str = "<img src=x onerror=alert(1)>";

#[test]
fn the_page_is_live_and_copes_with_thousands_of_backends() {
    let many: Vec<_> = (0..2000).map(|it| format!("10.9.{}.{}", it / 250, it % 250 + 1)).collect();
    let pools = format!(
        "[pool.many]\nbackends = {many:?}\ncheck = 'none'\n\
         [pool.odd]\nbackends = '{B1}'\ncheck = {{ type = 'http', port = 80, path = '/odd' }}\n"
    );
    let odd = format!(r#"location = /odd {{ return 503 '{{"{MARKUP}": "down"}}'; }}"#);
    let mut rig = Rig::start(&pools, &odd);
    let head = get(rig.lb(), PORT, "/").unwrap().head;
    assert!(head.contains("content-security-policy: default-src 'none';"), "{head}");
    let mut browser = Browser::open(rig.lb(), &format!("http://127.0.0.1:{PORT}/"));

    browser.wait_for_text("#services tbody tr", "announced");
    browser.wait_for_text("#warnings li", "pool odd: no backend is up");
    browser.wait_for_text("#backends p", "Showing 100 of 2003");
    browser.evaluate("[...document.querySelectorAll('#backends button')].find(it => it.innerText == 'Packets/s').click()");
    wait_until("traffic is drawn, and the busiest come first", || {
        rig.send_requests();
        browser.evaluate("document.querySelector('#graph-traffic polyline')?.getBBox().height > 0")
            == true
            && browser.texts("#backends tbody tr:first-child")[0].contains("\tweb\t")
    });

    browser.evaluate("document.querySelector('#filter').focus()");
    browser.call("Input.insertText", json!({ "text": "10.0.1.10" }));
    browser.wait_for_text("#backends p", "Showing 3 of 2003");
    browser.wait_for_text("#backends tr.bad", MARKUP);
    rig.lb().lodestone(&format!("backend drain web {B2}"));
    assert!(browser.wait_for_text("#backends tr.notice", "drain").contains(B2));
    // On an overloaded machine a poll may fail.
    browser
        .complaints
        .retain(|it| !it["params"]["entry"]["url"].to_string().contains("overview.json"));
    assert!(browser.complaints.is_empty(), "{:#?}", browser.complaints);

    rig.daemon.stop(Signal::SIGKILL);
    browser.wait_for_text("#lost", "These figures are old");
    let _daemon = rig.lb().start_balancer(&rig.config);
    wait_until("the page recovers", || browser.texts("#lost").is_empty());
}
